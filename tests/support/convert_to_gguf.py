"""Runs llama.cpp's converter on many checkpoints in one process: `python -m ... SOURCE_FOLDER JSON_LIST_OF_ARGUMENTS`.

It refuses tokenizers that it has never seen, such as the tiny one, so the files get no vocabulary.
"""

import json
import sys


def main(source, runs):
    sys.path.insert(0, source)
    import conversion
    import convert_hf_to_gguf

    for arguments in runs:
        with open(f"{arguments[0]}/config.json") as config:
            conversion.get_model_class(json.load(config)["architectures"][0])
        classes = [conversion.TextModel]
        for each in classes:
            each.set_vocab = conversion.TextModel._set_vocab_none
            classes += each.__subclasses__()
        sys.argv[1:] = arguments
        convert_hf_to_gguf.main()


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
