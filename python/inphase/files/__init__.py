"""Reads users' files as editors, spreadsheets and other programs save them."""

from inphase.files.json_rows import read_json_object
from inphase.files.locations import Location, read_records
from inphase.files.nested_text import unwrapped
from inphase.files.record import Record
from inphase.files.text import read_text

__all__ = ["Location", "Record", "read_json_object", "read_records", "read_text", "unwrapped"]
