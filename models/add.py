"""Keeps a run on the paper's traces in this folder: `python models/add.py RUN`."""

import json
import shutil
import sys
from pathlib import Path

from safetensors.torch import load_file, save_file

FILES = ("generation_config.json", "history.jsonl", "recipe.json", "tokenizer.json", "tokenizer_config.json")

run = Path(sys.argv[1])
config = json.loads((run / "config.json").read_text())
folder = Path(__file__).parent / f"{config['pencil_task']['task']}-paper-trace"
for name in FILES:
    shutil.copy(run / name, folder)
del config["auto_map"]  # it stays beside the package, so it needs no copy of the code
(folder / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
# Half the size. The config still says float32, so that is what they load as.
weights = {name: weight.half() for name, weight in load_file(run / "model.safetensors").items()}
save_file(weights, folder / "model.safetensors", {"format": "pt"})
