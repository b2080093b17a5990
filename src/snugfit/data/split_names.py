"""The three splits of the data, each with the names that files and data sets use for it."""

SPLIT_NAMES = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "val", "dev", "eval"},
    "test": {"test"},
}
SPLITS = tuple(SPLIT_NAMES)
