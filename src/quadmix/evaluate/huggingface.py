"""The loss of any Hugging Face causal model on a validation set. No code that comes with a model is run."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from quadmix.base.extras import import_transformers
from quadmix.base.messages import reason
from quadmix.errors import QuadmixError
from quadmix.evaluate.kernels import CHUNK
from quadmix.evaluate.packed import PackedPass, can_pack
from quadmix.evaluate.prefixes import grow_forest
from quadmix.proxy.arithmetic import suits_kernels
from quadmix.proxy.head import TokenScores, score_outputs
from quadmix.proxy.train import Network
from quadmix.valset.valset import ValSet

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
_BATCH_NODES = {"cpu": 1024, "cuda": 8192}
_NEVER_BRANCH = 1e30  # an attention cost at which every tree is one plain sequence


class OutsideModel:
    def __init__(self, name: str, device: str = "cpu", dtype: str = "float32") -> None:
        try:
            model, loading = import_transformers().AutoModelForCausalLM.from_pretrained(
                name, dtype=DTYPES[dtype], use_safetensors=True, trust_remote_code=False, output_loading_info=True
            )
        except QuadmixError:
            raise
        except Exception as error:  # transformers raises many types
            raise QuadmixError(
                f"{name} cannot be loaded ({reason(error)}). It must be a causal model that transformers knows, with "
                "safetensors weights and no code of its own."
            ) from error
        if missing := sorted(loading["missing_keys"]):
            raise QuadmixError(f"{name} lacks weights ({missing[0]}), so its loss would be noise. Give a whole model.")
        self.model, self.device = model.to(device).eval(), device
        self.config = model.config.get_text_config()
        self.vocabulary: int = model.get_input_embeddings().weight.shape[0]
        self.head = model.get_output_embeddings()
        self._probe(name)

    @torch.no_grad()  # what a model caches in inference mode could not be trained through
    def _probe(self, name: str) -> None:
        """Find out by trial whether the model is causal, and what it does between its output layer and its logits."""
        token = torch.tensor([[1, 2, 3, 4], [1, 2, 3, 5]], device=self.device)
        logits = self._logits(input_ids=token).float()
        moved = (logits[0] - logits[1]).abs().amax(dim=1)
        if moved[:-1].max() > 1e-3 * moved[-1] + 1e-6:
            raise QuadmixError(f"{name} is not causal: it sees the tokens that it should predict. Give a causal model.")
        planted: list[Tensor] = []

        def plant(head: torch.nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
            planted.append(torch.linspace(-1e3, 1e3, output.numel()).view(output.shape).to(output))
            return planted[-1].clone()

        if self.head is not None:
            with self.head.register_forward_hook(plant):
                logits = self._logits(input_ids=token)
        self._head_takes_any_rows = len(planted) == 1 and planted[0].shape[:2] == token.shape == logits.shape[:2]
        self._head_is_last = (
            self._head_takes_any_rows
            and type(self.head) is torch.nn.Linear
            and torch.equal(logits.float(), planted[0].float())
        )

    def network(self, start: tuple[int, ...], pass_rows: int) -> Network:
        """For the trainer. Each row is read after the `start` tokens. The output layer must be frozen."""
        # The sampled softmax needs logits that are a plain matmul. Other models get the exact one.
        head = self.head.weight if self._head_is_last and self.head.bias is None else None
        opening = torch.tensor(start, dtype=torch.int64, device=self.device)

        def body(tokens: Tensor) -> Tensor:
            inputs = torch.cat([opening.expand(len(tokens), -1), tokens], dim=1)
            row, column = np.indices(tuple(tokens.shape)).reshape(2, -1)
            outputs = self._forward({"input_ids": inputs}, row, column + len(start))
            return self.head(outputs) if self._head_is_last and head is None else outputs

        return Network(self.model, None, head, body, pass_rows)

    def token_losses(self, valset: ValSet) -> NDArray[np.float32]:
        """Nats at each scored token, in the set's order."""
        return self.token_scores(valset, False, None).losses

    @torch.inference_mode()
    def token_scores(self, valset: ValSet, greedy: bool, advance: Callable[[float], None] | None) -> TokenScores:
        targets = torch.from_numpy(valset.tokens[valset.scored].astype(np.int64)).to(self.device)
        outputs = self._packed if can_pack(self.model, int(np.diff(valset.offsets).max())) else self._padded
        head = (self.head.weight, self.head.bias) if self._head_is_last else None
        return score_outputs(outputs(valset), head, targets, greedy, advance)

    def _packed(self, valset: ValSet) -> Iterator[tuple[NDArray[np.int64], Tensor]]:
        """Per batch: places among the scored tokens, and the final hidden state, or else the logits, for each."""
        # A layer does about 12 width² multiplications per token, and 2 width per query-key pair.
        cost, skips = 1 / (3 * self.config.hidden_size), suits_kernels(next(self.model.parameters()))
        forest = grow_forest(valset, cost, CHUNK) if skips else grow_forest(valset, cost)
        by_node, bounds = forest.predictions()
        firsts = np.unique(forest.roots[:-1] // _BATCH_NODES[self.device], return_index=True)[1]
        with PackedPass(self.model) as packed:
            for first, stop in pairwise([*firsts, len(forest.roots) - 1]):
                places = by_node[bounds[first] : bounds[stop]]
                column = forest.predictor[places] - forest.roots[first]
                yield places, self._forward(packed.inputs(forest, first, stop, column), np.zeros_like(column), column)

    def _padded(self, valset: ValSet) -> Iterator[tuple[NDArray[np.int64], Tensor]]:
        """The same for any model, with one sequence per row. Those of a batch are of nearly one length."""
        forest = grow_forest(valset, _NEVER_BRANCH)
        by_node, bounds = forest.predictions()
        for trees in forest.batches(_BATCH_NODES[self.device]):
            places = np.concatenate([by_node[bounds[tree] : bounds[tree + 1]] for tree in trees])
            row = np.repeat(np.arange(len(trees)), bounds[trees + 1] - bounds[trees])
            roots, sizes = forest.roots[trees, None], np.diff(forest.roots)[trees, None]
            token = torch.from_numpy(forest.token[roots + np.minimum(np.arange(sizes.max()), sizes - 1)])
            column = forest.predictor[places] - roots[row, 0]
            yield places, self._forward({"input_ids": token.to(self.device)}, row, column)

    def _forward(self, inputs: dict[str, Any], row: NDArray[np.int64], column: NDArray[np.int64]) -> Tensor:
        if not self._head_takes_any_rows:
            return self._logits(**inputs)[row, column]
        hidden: list[Tensor] = []

        def select(head: torch.nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            """The output layer gets the predictors alone, so that scaling or capping after it is still the model's."""
            hidden.append(arguments[0][row, column])
            return hidden[0][None, : 0 if self._head_is_last else None], *arguments[1:]

        with self.head.register_forward_pre_hook(select):
            logits = self._logits(**inputs)
        return hidden[0] if self._head_is_last else logits[0]

    def _logits(self, **inputs: Any) -> Tensor:
        return self.model(**inputs, use_cache=False).logits
