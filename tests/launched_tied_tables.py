"""Each launched rank trains with `TiedEmbeddingsCallback`, and saves its weights or the error."""

import os
import sys
from pathlib import Path

from safetensors.torch import save_file

from tests.training.test_tied_tables import llama, train, with_equal_tables
from tilt_hf import TiedEmbeddingsCallback, TiltError

if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), os.environ["RANK"]
    for name, model in {"separate": with_equal_tables(), "tied": llama(is_tied=True)}.items():
        try:
            weights = train(model, folder / name, callback=TiedEmbeddingsCallback())
        except TiltError as error:
            (folder / f"error-{rank}.txt").write_text(str(error))
            break
        copies = {key: tensor.clone() for key, tensor in weights.items()}
        save_file(copies, folder / f"{name}-{rank}.safetensors")
