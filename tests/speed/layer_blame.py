"""How often live pairs with --profile name the one layer of twenty that was made costlier, and blame unchanged code.

python tests/speed/layer_blame.py [TRIALS]

Each trial makes another layer four times as wide inside, which adds about 15% to the call.
"""

import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from veribench.core.analysis.metrics.layer_blame import layers_to_blame
from veribench.core.analysis.metrics.layers import LayerChange

ROOT = Path(__file__).parent.parent.parent
SIDE = (
    f"--model {ROOT}/tests/scripts/explained_models.py:stack --shape 256,128 --batch-axis 0 --threads 1 --min-time 0.3"
)


def blamed(costly):
    """Return the gate's verdict, the first of its `layers`, and the layers that its text names."""
    candidate = SIDE if costly is None else f"{SIDE} --set kwargs.costly={costly}"
    with tempfile.TemporaryDirectory() as folder:
        words = ["--baseline", SIDE, "--candidate", candidate, "--profile", "--format", "json", "--output-dir", folder]
        done = subprocess.run([sys.executable, ROOT / "compare.py", *words], capture_output=True)
    (cell,) = json.loads(done.stdout)["cells"]
    layers = [LayerChange(**layer) for layer in cell["layers"] or []]
    return cell["verdict"], layers and layers[0].name, [layer.name for layer in layers_to_blame(layers)]


if __name__ == "__main__":
    trials = int(sys.argv[1]) if len(sys.argv) > 1 else 20
    changed, unchanged = Counter(), Counter()
    for trial in range(trials):
        name = f"blocks.{trial % 20}"
        verdict, first, named = blamed(trial % 20)
        changed.update(
            {verdict: 1, "named first": first == name and named[:1] == [name], "named alone": named == [name]}
        )
        verdict, _, named = blamed(None)
        unchanged.update({verdict: 1, "blamed a layer": bool(named)})
        print(f"after {trial + 1} trials: changed {dict(changed)}; unchanged {dict(unchanged)}", flush=True)
