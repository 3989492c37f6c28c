"""The proposer for future frames, which forces the structure tokens and leaves the image codes to the model."""

from collections.abc import Sequence

from latentvla_jax.inference.speculative.tree import UNCONSTRAINED_TOKEN, DraftTree, Proposer, propose_root_only
from latentvla_jax.tokenization.frames import FrameVocabulary


def make_frame_proposer(vocabulary: FrameVocabulary, shape: tuple[int, int, int], eos_id: int) -> tuple[Proposer, int]:
    """Returns a proposer for frames of `shape` (frames, rows, columns), and their token count including `eos_id`."""
    template_ids = vocabulary.get_template_ids(shape).tolist()
    template = [UNCONSTRAINED_TOKEN if token == vocabulary.first_code_id else token for token in template_ids] + [
        eos_id
    ]

    def propose_tree(generated: Sequence[int], max_nodes: int) -> DraftTree:
        forced = template[len(generated) : len(generated) + max_nodes] or [eos_id]
        if UNCONSTRAINED_TOKEN in forced:
            forced = forced[: forced.index(UNCONSTRAINED_TOKEN) + 1]
        tokens = [*propose_root_only(generated, max_nodes).tokens, *forced[:-1]]
        return DraftTree(tokens, [0, *range(len(tokens) - 1)], forced)

    return propose_tree, len(template)
