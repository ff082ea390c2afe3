import subprocess
import sys
from importlib.util import find_spec

import pytest

from examples.test_pretrained_models import EXAMPLES, LANGUAGE_MODEL, download

FORMATS = ["transformers-block", "compressed-static", "torchao-tensor", "modelopt"]


@pytest.mark.skipif(
    not all(map(find_spec, ("compressed_tensors", "torchao", "modelopt"))),
    reason="needs the libraries that write the checkpoints",
)
def test_a_language_model_keeps_each_librarys_perplexity():
    """In its own process, since importing ModelOpt changes transformers."""
    command = [sys.executable, EXAMPLES / "fp8_checkpoints.py", *FORMATS, "--tokens", "96"]
    result = subprocess.run(
        [*command, "--model", download(LANGUAGE_MODEL)], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    rows = [line.split() for line in result.stdout.splitlines() if line.startswith((*FORMATS,))]
    assert [row[0] for row in rows] == FORMATS
    for _, theirs, ours, layers in rows:
        assert float(ours) == pytest.approx(float(theirs), rel=0.1)
        assert layers == "210"
