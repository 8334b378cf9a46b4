"""Finding the user's CANN toolkit."""

from __future__ import annotations

import dataclasses
import os
import re
import shutil
from pathlib import Path

from mhc_graph_ops.errors import MhcError

__all__ = ["Toolkit", "find_toolkit", "prepend"]


@dataclasses.dataclass(frozen=True)
class Toolkit:
    home: Path

    @property
    def atc(self) -> Path:
        return self.home / "bin" / "atc"

    @property
    def include(self) -> Path:
        return self.home / "include"

    @property
    def libraries(self) -> Path:
        return self.home / "lib64"

    @property
    def version(self) -> str | None:
        """That of the operator package, which holds the kernels."""
        file = self.home / "opp" / "version.info"
        if not file.is_file():
            return None
        match = re.search(r"^Version=(\S+)", file.read_text(errors="replace"), re.MULTILINE)
        return match[1] if match else None


def find_toolkit() -> Toolkit:
    """The toolkit whose set_env.sh was sourced, or else the one that the `atc` on PATH belongs to."""
    atc = shutil.which("atc")
    home = os.environ.get("ASCEND_HOME_PATH") or (atc and Path(atc).parent.parent)
    if not home:
        raise MhcError(
            "CANN was not found: ASCEND_HOME_PATH is not set. Install the CANN toolkit (9.2.0 or later is the safer "
            "choice; the mHC kernels came in 9.1.0) and the operator package for your chip, then run "
            "`source /usr/local/Ascend/cann/set_env.sh`. No NPU is needed. Checking, preparing and a dry run "
            "work without CANN."
        )
    toolkit = Toolkit(Path(home).absolute())
    for file in (toolkit.atc, toolkit.include / "register" / "register.h", toolkit.libraries / "libregister.so"):
        if not file.is_file():
            raise MhcError(
                f"'{toolkit.home}' is not a whole CANN toolkit: it lacks '{file.relative_to(toolkit.home)}'. Install "
                "the toolkit, not only the runtime, and source its set_env.sh."
            )
    return toolkit


def prepend(variable: str, folder: Path) -> dict[str, str]:
    """The setting that puts `folder` first in a search path of the environment."""
    return {variable: os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))}
