#!/usr/bin/env python3
"""Turns a UTF-8 text into a token file for `zero-engine-gpt --tokens`."""

import argparse
import struct
import sys
from pathlib import Path

from transformers import AutoTokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name on the Hugging Face Hub, or a folder with a tokenizer")
    parser.add_argument("text", type=Path)
    parser.add_argument("tokens", type=Path, help="the file to write")
    arguments = parser.parse_args()
    try:
        text = arguments.text.read_text(encoding="utf-8")
        if arguments.tokens.exists() and arguments.tokens.samefile(arguments.text):
            sys.exit(f"{arguments.tokens} is the text itself")
        tokenizer = AutoTokenizer.from_pretrained(arguments.model)
        ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        id_type = "H" if len(tokenizer) <= 1 << 16 else "I"
        arguments.tokens.write_bytes(
            struct.pack(f"<8sQQ{len(ids)}{id_type}", b"ZETOKEN1", len(tokenizer), len(ids), *ids)
        )
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"cannot tokenize {arguments.text}: {error}")
    print(f"{arguments.tokens}: {len(ids)} tokens from a vocabulary of {len(tokenizer)}")


if __name__ == "__main__":
    main()
