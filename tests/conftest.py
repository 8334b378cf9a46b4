import os

from hypothesis import settings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# readline sets it for pytest's workers, and the commands would then fold what they print.
os.environ.pop("COLUMNS", None)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
