"""Writes a release's personalised titles: one for each item and each of its best clusters."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from safetensors.numpy import save
from torch import Tensor

from rankline_contract.base.files import write_json
from rankline_contract.catalogue.eligibility import Eligible
from rankline_contract.catalogue.items import NO_ITEMS, Catalogue
from rankline_contract.errors import DataError
from rankline_contract.recommender.event_types import EventTypes
from rankline_contract.recommender.history import Erased, Snapshot
from rankline_contract.recommender.selection import top_popular
from rankline_contract.recommender.titles import CLUSTERS_FILE, FORMAT_VERSION, TITLES_FILE

from ..fit.distributed.ranks import choose_device
from ..fit.progress import every_few_seconds
from ..recommender.run import Run
from ..text.cache import default_folder
from ..titles.catalogue import item_texts
from ..titles.clusters import affinities, centres_of
from ..titles.run import TitleRun
from ..titles.user_model import UserModel
from .staging import Staged

_CLUSTERED_USERS, _AT_ONCE = 65_536, 512


@torch.no_grad()
def stage_titles(run: TitleRun, recommender: Run, erased: Erased, staged: Staged) -> None:
    options, device, catalogue = (
        staged.options,
        choose_device(None),
        Catalogue.open(recommender.folder),
    )
    texts, attributes = item_texts(catalogue)
    model, encoder = run.models(device)
    titles = [text.title for text in texts]
    # A last row of zeros pads the histories.
    vectors = encoder.vectors([*titles, ""], default_folder(), staged.say).to(device)
    snapshot = recommender.snapshot().without(erased)
    users = _user_vectors(model.user, vectors, snapshot, recommender.settings.event_types)
    centres = centres_of(users, options.title_clusters)
    sizes = affinities(users, centres).argmax(1).bincount(minlength=len(centres))

    untitled = np.flatnonzero([not title for title in titles])
    eligible = Eligible(catalogue, NO_ITEMS).without(untitled)
    popular = top_popular(eligible, catalogue.trends, options.titled_items)
    items = model.user.item(vectors)
    # The match says how much more than others a cluster likes an item, and its size does the rest.
    wanted = torch.cat(
        [model.user.match(centres, part[:, None]) for part in items[popular].split(_AT_ONCE)]
    )
    best = (wanted + sizes.log()).topk(min(options.titles_per_item, len(centres))).indices
    pairs = list(zip(popular.repeat(best.shape[1]).tolist(), best.flatten().tolist(), strict=True))

    staged.say(f"Writing {len(pairs):,} titles for {len(centres)} clusters of users")
    written = model.write(
        [texts[item] for item, _ in pairs],
        centres[best.flatten()],
        every_few_seconds(staged.say, "Writing"),
    )
    kept: list[dict[str, str]] = [{} for _ in centres]
    for (item, cluster), (title, fault) in zip(pairs, written, strict=True):
        if not fault and title != titles[item]:
            kept[cluster][catalogue.ids[item]] = title
    faults = Counter(fault for _, fault in written if fault)
    staged.say(_summary(len(written), sum(map(len, kept)), faults.most_common()))

    content = {
        "attributes": attributes,
        "written": len(written),
        "rejected": faults,
        "titles": kept,
    }
    write_json(staged.entry / TITLES_FILE, {"format_version": FORMAT_VERSION, **content})
    table = model.user.weights(items, vectors)[:, None] * affinities(items, centres)
    arrays = {"affinities": table.cpu().numpy(), "recency": model.user.recency.exp().cpu().numpy()}
    (staged.entry / CLUSTERS_FILE).write_bytes(save(arrays))


def _user_vectors(
    model: UserModel, vectors: Tensor, snapshot: Snapshot, event_types: EventTypes | None
) -> Tensor:
    users = np.random.default_rng(0).permutation(len(snapshot))[:_CLUSTERED_USERS]
    length = len(model.recency)
    histories = np.full((len(users), length), -1)
    for row, user in zip(histories, users, strict=True):
        items = snapshot.at(user).positive(event_types).items[-length:]
        row[length - len(items) :] = items
    histories = histories[vectors.any(1).cpu().numpy()[histories].any(1)]
    if not len(histories):
        raise DataError("No user has an event on an item with a title, so none can be clustered.")
    return torch.cat([model(vectors[part]) for part in torch.from_numpy(histories).split(_AT_ONCE)])


def _summary(written: int, kept: int, faults: Sequence[tuple[str, int]]) -> str:
    rejected = sum(count for _, count in faults)
    causes = "; ".join(f"{count:,} {fault}" for fault, count in faults)
    return (
        f"Kept {kept:,} titles. {written - kept - rejected:,} were the item's own, and "
        f"{rejected:,} ({rejected / written:.1%}) were rejected{causes and ': '}{causes}"
    )
