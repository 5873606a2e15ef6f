"""How large and how deep users' input may be. docs/data.md states the same figures."""

MAX_NESTING = 100  # levels of lists and objects
MAX_ROW_LENGTH = 32 * 2**20  # characters; a million token ids with their mask take a third of it
MAX_TEXT_LENGTH = 256 * 2**20  # characters in a file that is read whole, such as tokenizer.json
MAX_RECIPE_LENGTH = 2**20  # characters, also once its aliases are written out
MAX_RENDERED_LENGTH = 2 * MAX_ROW_LENGTH  # characters that a chat template makes of one row
MAX_RENDER_SECONDS = 10.0
MAX_IMAGE_PIXELS = 2**27  # in a file, before it is scaled down for the model
MAX_IMAGE_BYTES = 256 * 2**20  # of a file or a download

TOO_DEEP = f"nested too deeply; the limit is {MAX_NESTING} levels"
ROW_TOO_LONG = f"the row is longer than the limit of {MAX_ROW_LENGTH:,} characters"


def is_too_deep(value: object) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        level = [
            item
            for held in level
            if isinstance(held, dict | list | tuple)
            for item in (held.values() if isinstance(held, dict) else held)
            if isinstance(item, dict | list | tuple)
        ]
        if not level:
            return False
    return True
