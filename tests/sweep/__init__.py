"""Architectures beyond the zoo, chosen for the variety of their spellings. Run ``python -m tests.sweep``.

Like the zoo's, they are tiny, randomly initialised and unmodified. Their site
counts are model-labelled from the sources by the definitions in ``tests.zoo``.
A label says what the model computes: when the passes disagree, mend the passes
or give the entry a ``miss``, and change the label only if it misreads the source.
"""

from tests.sweep import diffusers_models, transformers_models  # noqa: F401  (they fill the registry)
from tests.sweep.registry import SWEEP

__all__ = ["SWEEP"]
