"""From a data set to a file of pairs, shared between ranks and safe to stop."""

import contextlib
import functools
import logging
from collections.abc import Iterator

from .. import data
from ..data.columns import Row
from ..generation import rollout
from ..generation.served import ServedModel
from ..rewards.functions import names_function
from ..rewards.reward import Reward
from ..system import loading, models, ranks
from ..system.cache import Cache
from .config import PairsConfig
from .making import LocalModel, PairMaker, PairRequest, plan
from .output import claim, summarize, write_pairs
from .saved import PairsByRow, SavedPairs, run_identity, unfinished_folder
from .source import as_given, read_source

logger = logging.getLogger(__name__)

# What a rank samples between two saves: enough to fill its batches, and few enough to lose only minutes.
CPU_SAMPLES_PER_SAVE = 512
ACCELERATOR_SAMPLES_PER_SAVE = 8192


def build_pairs(config: PairsConfig) -> None:
    """Every rank calls this, and rank 0 alone reads and writes files."""
    with contextlib.ExitStack() as stack:
        ranks.on_main(lambda: stack.enter_context(claim(config.output, config.overwrite)))
        rows, other_columns = ranks.on_main(lambda: read_source(config))
        if config.model_name_or_path is None:
            ranks.on_main(lambda: write_pairs(config.output, [as_given(row) for row in rows]))
            return
        maker = _load(config, rows)
        saved = SavedPairs(config, ranks.on_main(lambda: run_identity(config, rows, maker)))
        made = ranks.on_main(saved.read)
        _sample(
            maker, plan(rows, config.quality or "mix", config.best_of, config.sampled_share, config.seed), made, saved
        )
        pairs = [
            pair | {name: row[name] for name in other_columns if name not in pair}
            for row in rows
            if (pair := made[row["source_row"]])
        ]

        def finish() -> None:
            if pairs:
                write_pairs(config.output, pairs)
            saved.delete()
            summarize(pairs, len(rows))

        ranks.on_main(finish)


def _load(config: PairsConfig, rows: list[Row]) -> PairMaker:
    makers: list[PairMaker] = []

    def load() -> None:
        name, judge = str(config.model_name_or_path), str(config.reward_model)
        spec = judge if names_function(judge) else loading.load_classifier(judge, loading.reward_options(config))
        reward = Reward(spec, config.reward_label)
        rollout.require_columns(reward, rows[0], has_tokenizer=not config.model_url)
        policy: LocalModel | ServedModel
        if config.model_url:
            cache = Cache(unfinished_folder(config) / "served")
            policy = ServedModel(config.model_url, name, "--model_url", cache, config.model_concurrency)
        else:
            policy = LocalModel(*loading.load_policy(name, loading.inference_options(config, config.model_revision)))
        makers.append(PairMaker(policy, reward, config.generation_kwargs, config.seed))

    ranks.on_each(load)
    return makers[0]


def _sample(maker: PairMaker, requests: list[PairRequest], made: PairsByRow, saved: SavedPairs) -> None:
    """Add the missing pairs to `made`, and save them part by part."""
    waiting = [request for request in requests if request.row["source_row"] not in made]
    # Longest first: similar lengths share a batch, and running out of memory happens at the start.
    waiting.sort(key=lambda request: -len(data.as_text(request.row["prompt"])))
    per_rank = CPU_SAMPLES_PER_SAVE if models.device().type == "cpu" else ACCELERATOR_SAMPLES_PER_SAVE
    for part in _parts(waiting, min(ranks.gather(per_rank)) * ranks.world_size()):
        if made and ranks.rank() == 0:
            logger.info(f"{len(made):,} of {len(requests):,} prompts are done, and saved in {saved.folder}.")
        new = dict(
            zip([request.row["source_row"] for request in part], ranks.share_out(part, maker.make), strict=True)
        )
        ranks.on_main(functools.partial(saved.add, new))
        made |= new


def _parts(requests: list[PairRequest], samples: int) -> Iterator[list[PairRequest]]:
    """Consecutive requests that need about `samples` samples together."""
    start = count = 0
    for end, request in enumerate(requests, 1):
        count += request.samples or 1
        if count >= samples or end == len(requests):
            yield requests[start:end]
            start, count = end, 0
