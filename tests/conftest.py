import gc
import os

from hypothesis import settings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# readline sets it for pytest's workers, and the commands would then fold what they print.
os.environ.pop("COLUMNS", None)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# At its default pace, the collector takes a third of the time of a test that copies graphs.
gc.set_threshold(50_000)

# The files whose slow tests take half a minute or more, roughly longest first. They start before the others, so that
# short files are left to even out the workers at the end.
LONGEST_FILES = [
    "test_kernels.py",
    "test_install.py",
    "test_manual.py",
    "test_agreement_rule.py",
    "test_retrofit.py",
    "test_exported_text.py",
    "test_fusion_properties.py",
    "test_fixed_length.py",
    "test_own_exports.py",
    "test_backend_models.py",
    "test_checkpoint_loading.py",
    "test_spellings.py",
    "test_native_binding.py",  # late, so that ccache has the sanitized kernels from test_kernels.py
    "test_transformers_export.py",
    "test_torch_kernels.py",
    "test_whole_check.py",
    "test_file_layouts.py",
]


def pytest_collection_modifyitems(items):
    places = {name: place for place, name in enumerate(LONGEST_FILES)}
    items.sort(key=lambda item: places.get(item.path.name, len(places)))


def pytest_collection_finish():
    """The modules and the tests stay until the end, so the collector need not scan them again."""
    gc.collect()
    gc.freeze()
