import json

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from mhc_graph_ops.runtime.tokenizer import TextStream, Tokenizer
from mhc_onnx import MhcError
from support.text_models import BOS, CHAT_TEMPLATE, EOS, USER, byte_tokenizer, piece_tokenizer

PROMPT = f" the cat <b>é</b> {{{{ 1 + 1 }}}} {USER}猫\n"
TEMPLATES = {
    "plain": CHAT_TEMPLATE,
    "white space": "{% for m in messages %}\n    {% if m.role == 'user' %}\n a {{ m.content | trim }}\n"
    "    {% endif %}\n{% endfor %}\n{% if add_generation_prompt %}reply{% endif %}\n",
    "json": "{{ messages | tojson }}{{ {'b': 1, 'a': 2} | tojson(indent=2) }}",
    "loop controls": "{% for i in range(5) %}{% if i == 2 %}{% break %}{% endif %}{{ i }}{% endfor %}",
    "generation": "{% generation %}{{ messages[0].content }}{% endgeneration %}{{ eos_token }}",
    "variables": "{{ tools is none }} {{ documents is none }} {{ pad_token is defined }} {{ strftime_now('%Y') }}",
}


def edit_settings(folder, **settings):
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def our_chat(folder):
    tokenizer = Tokenizer(folder)
    return tokenizer.encode(PROMPT, tokenizer.chat_template())


def their_chat(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "user", "content": PROMPT}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)
def test_a_chat_has_the_tokens_that_transformers_gives_it(tmp_path, template):
    byte_tokenizer(adds_bos=True, chat_template=template).save_pretrained(tmp_path)
    assert our_chat(tmp_path) == their_chat(tmp_path)


@pytest.mark.parametrize(
    "template",
    [CHAT_TEMPLATE, [{"name": "tool_use", "template": "no"}, {"name": "default", "template": CHAT_TEMPLATE}]],
    ids=["text", "list"],
)
def test_older_settings_hold_the_template_and_tokens_as_objects(tmp_path, template):
    byte_tokenizer().save_pretrained(tmp_path)
    edit_settings(tmp_path, chat_template=template, bos_token={"__type": "AddedToken", "content": BOS})
    assert our_chat(tmp_path) == their_chat(tmp_path)


@pytest.mark.parametrize("adds_bos", [False, True])
@pytest.mark.parametrize(
    "settings", [{"add_bos_token": False}, {"add_bos_token": True}, {"split_special_tokens": True}], ids=str
)
def test_plain_text_has_the_tokens_that_transformers_gives_it(tmp_path, adds_bos, settings):
    tokenizer = byte_tokenizer(adds_bos=adds_bos)
    tokenizer.backend_tokenizer.enable_truncation(3)  # as training leaves it
    tokenizer.backend_tokenizer.enable_padding(length=99, pad_token=EOS)
    tokenizer.save_pretrained(tmp_path)
    edit_settings(tmp_path, **settings)
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path)(PROMPT)["input_ids"]
    assert Tokenizer(tmp_path).encode(PROMPT, None) == expected


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ raise_exception('Needs a system message') }}", "Needs a system message"),
        ("{% if %}", "Expected an expression"),
        ("{{ 1 / 0 }}", "division by zero"),
        ("", "no text"),
    ],
)
def test_a_template_that_fails_or_leaves_the_sandbox_is_an_error(tmp_path, template, message):
    byte_tokenizer(chat_template=template).save_pretrained(tmp_path)
    with pytest.raises(MhcError, match=f"chat template failed.*{message}"):
        our_chat(tmp_path)


def test_named_templates_without_a_default_are_an_error(tmp_path):
    byte_tokenizer().save_pretrained(tmp_path)
    edit_settings(tmp_path, chat_template=[{"name": "tool_use", "template": "no"}])
    with pytest.raises(MhcError, match="no default chat template"):
        our_chat(tmp_path)


@pytest.fixture(scope="module", params=[byte_tokenizer, piece_tokenizer])
def both(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    theirs = request.param()
    theirs.save_pretrained(folder)
    return Tokenizer(folder), theirs


@given(st.lists(st.sampled_from([" ", "a", " cat", "é", "猫", "🙂", "\n", BOS]), max_size=12), st.sampled_from("a🙂"))
def test_streamed_pieces_are_whole_characters_and_add_up_to_the_text(both, parts, prompt):
    ours, theirs = both
    prompt_tokens = theirs.encode(prompt)
    tokens = theirs.encode("".join(parts), add_special_tokens=False)
    stream = TextStream(ours, prompt_tokens)
    pieces = [stream.add(token) for token in tokens]
    assert prompt + "".join(pieces) == theirs.decode(prompt_tokens + tokens, skip_special_tokens=True)
    assert stream.rest() == ""


def test_a_broken_character_is_shown_as_one_and_spoils_no_other(both):
    ours, theirs = both
    first, second = theirs.encode("é", add_special_tokens=False)[-2:]
    letter = theirs.convert_tokens_to_ids("a")
    stream = TextStream(ours, [letter])
    pieces = [stream.add(token) for token in (first, second, first, letter, first)]
    assert [*pieces, stream.rest()] == ["", "é", "", "\ufffda", "", "\ufffd"]
