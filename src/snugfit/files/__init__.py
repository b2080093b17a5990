"""This package reads users' files as text or as rows, and writes snugfit's own files atomically."""

from snugfit.files.decoding import read_text
from snugfit.files.outputs import claim_output
from snugfit.files.writing import cache_folder, new_file, new_folder, write_json, write_text

__all__ = ["cache_folder", "claim_output", "new_file", "new_folder", "read_text", "write_json", "write_text"]
