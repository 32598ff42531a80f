import json
import shutil
import subprocess
import sys

from feedline import Loader, presets
from support.batches import fingerprints

PROGRAM = """
import json, pickle, sys
import torch.distributed as distributed
import feedline, feedline.torch
from support.batches import fingerprints

server, photos, fewer, moved, state, results = sys.argv[1:]
distributed.init_process_group("gloo")
rank = distributed.get_rank()

def run(path=photos, state=None, own={}, **changes):
    recipe = feedline.presets.imagenet_train(path, **{"batch_size": 2, "size": 16, **changes})
    loader = feedline.torch.Loader(recipe, server, **own)
    if state:
        loader.load_state_dict(json.loads(state))
    distributed.barrier()
    try:
        return fingerprints(loader)
    except feedline.StateError as error:
        return str(error)

def train(habit, seed, path=photos, **changes):
    # Two epochs, with the ranks in step. Every rank runs the same collectives, even on an error.
    recipe = feedline.presets.imagenet_train(path, batch_size=2, size=16, seed=seed)
    recipe = recipe.replace(**changes)
    # A pickled recipe is the same recipe.
    loader = feedline.torch.Loader(pickle.loads(pickle.dumps(recipe)) if rank else recipe, server)
    kept, seen, errors = habit(loader, None), [], [None, None]
    for epoch in range(2):
        batches = iter(loader)
        for step in range(7):
            error = None
            try:
                if (batch := next(batches, None)) is not None:
                    seen += [(epoch, id) for id in batch.ids.tolist()]
                    habit(loader, step)
            except feedline.StateError as raised:
                error = [step, str(raised)]
            errors[rank] = errors[rank] or error
            distributed.all_gather_object(errors, errors[rank])
            if all(errors):
                return errors[rank]
    return seen

def on_rank_0(action, at=None):
    return lambda loader, step: action(loader) if rank == 0 and step == at else None

def keep_look(loader):
    batches = iter(loader)
    next(batches)
    return batches

def look(loader):
    next(iter(loader))

def look_then_set_epoch(loader, step):
    if step is None:
        on_rank_0(look)(loader, step)
        loader.set_epoch(3)

def outage_on_one_rank(seed):
    recipe = feedline.presets.imagenet_train(photos, batch_size=2, size=16, seed=seed)
    loader, seen = feedline.torch.Loader(recipe, server), []
    batches = iter(loader)
    for step in range(6):
        if rank == 0 and step == 2:
            loader.rewind(2)
            batches = iter(loader)
        seen += [(0, id) for id in next(batches).ids.tolist()]
        distributed.barrier()
    return seen + [(1, id) for batch in loader for id in batch.ids.tolist()]

def in_groups():
    from torch.distributed.device_mesh import init_device_mesh

    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
    groups = {"dp": mesh["dp"], "tp": mesh["tp"], "world": distributed.group.WORLD}
    found = {name: run(seed=70, own={"process_group": group}) for name, group in groups.items()}
    try:
        run(own={"process_group": mesh})
    except feedline.RecipeError as error:
        return found | {"mesh": str(error)}

outcomes = {
    "look": train(on_rank_0(look), 50),
    "moved look": train(on_rank_0(look), 58, [photos, moved][rank]),
    "kept look": train(on_rank_0(keep_look), 51),
    "set_epoch": train(on_rank_0(lambda loader: loader.set_epoch(1)), 52),
    "load": train(on_rank_0(lambda loader: loader.load_state_dict(json.loads(state))), 0),
    "unshuffled": train(on_rank_0(look), 57, shuffle=False),
    "peek": train(on_rank_0(lambda loader: loader.peek()), 53),
    "inner look": train(on_rank_0(look, at=2), 54),
    "look, set_epoch": train(look_then_set_epoch, 55),
    "continued": outage_on_one_rank(56),
    "groups": in_groups(),
    "seed": run(seed=10 + rank),
    "recipe": run(size=20 + rank),
    "batch": run(batch_size=3 + rank),
    "data": run([photos, fewer][rank], seed=20),
    "moved": run([photos, moved][rank], seed=30),
    "alone": run(seed=40 + rank, own={"rank": 0, "world_size": 1}),
    "resumed": run(state=state),
}
with open(f"{results}/{rank}.json", "w") as file:
    json.dump(outcomes, file)
distributed.barrier()
distributed.destroy_process_group()
"""


def test_ranks_that_disagree_are_stopped_and_the_others_run(photos, server, tmp_path, request):
    fewer, moved = (shutil.copytree(photos, tmp_path / name) for name in ("fewer", "moved"))
    next(fewer.glob("*/*.jpg")).unlink()
    with Loader(presets.imagenet_train(photos, batch_size=4, size=16), server) as loader:
        batches = iter(loader)
        next(batches)
        state, rest = json.dumps(loader.state_dict()), fingerprints(batches)
    script = tmp_path / "train.py"
    tests = str(request.config.rootpath / "tests")
    script.write_text(f"import sys; sys.path.insert(0, {tests!r})\n{PROGRAM}")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    arguments = [script, server, photos, fewer, moved, state, tmp_path]
    subprocess.run([*torchrun, *rendezvous, *arguments], check=True)

    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    assert "seed is 11 on rank 1 and 10 on rank 0" in ranks[0]["seed"]
    assert "seed is 10 on rank 0 and 11 on rank 1" in ranks[1]["seed"]
    assert "23 samples on rank 1 and 24 on rank 0" in ranks[0]["data"]
    for habit in ("look", "moved look", "kept look", "set_epoch", "load"):
        for step, message in (outcomes[habit] for outcomes in ranks):
            assert step <= 5
            assert "The ranks disagree" in message
            assert "peek()" in message
    assert "rank 0 began its loop in epoch 1" in ranks[0]["look"][1]
    for habit in ("unshuffled", "peek", "inner look", "look, set_epoch", "continued"):
        seen = sorted(tuple(row) for outcomes in ranks for row in outcomes[habit])
        assert seen == [(epoch, id) for epoch in range(2) for id in range(24)], habit
    first, second = (outcomes["groups"] for outcomes in ranks)
    assert first["dp"] == second["dp"]
    assert sorted(first["tp"] + second["tp"]) == sorted(first["dp"])
    assert first["world"] == first["tp"]
    assert 'mesh["dp"]' in first["mesh"]
    for outcomes in ranks:
        assert "the recipe differs in the field(s) image" in outcomes["recipe"]
        assert "batch_size=3, last_batch='drop' on rank 0" in outcomes["batch"]
        assert "disagree" in outcomes["data"]
        assert sorted(id for id, _ in outcomes["alone"]) == list(range(24))
    assert sorted(id for outcomes in ranks for id, _ in outcomes["moved"]) == list(range(24))
    assert sorted(tuple(row) for outcomes in ranks for row in outcomes["resumed"]) == sorted(rest)
