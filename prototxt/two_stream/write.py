"""The thesis's networks, and solvers with the settings of its section 5.1.4."""

from collections.abc import Iterable
from typing import Any

from caffe_compat.prototxt.draft import message_text
from caffe_compat.prototxt.two_stream import shipped
from caffe_compat.prototxt.two_stream.networks import DYNAMIC, STREAM_LAYERS, fusion, network_files
from caffe_compat.schema.messages import pb

HED_WEIGHTS = "hed_pretrained_bsds.caffemodel"


def stage(name: str, source: str = "", flow: str = "", **settings: Any) -> dict[str, Any]:
    return {"name": name} | ({"source": source} if source else {}) | {"flow": flow} | settings


def _solver(task: str, network: str, comment: str, result: str = "", /, **settings: Any) -> tuple[str, str]:
    stages, result = ["objects"] if task == "objects" else [], result or network
    text = message_text(
        pb.SolverParameter,
        comment,
        net=f"{network}.prototxt",
        **({"train_state": {"stage": stages}} if stages else {}),
        test_state=[{"stage": ["val", *stages]}],
        test_iter=[100],
        test_interval=1000,
        lr_policy="plateau",
        gamma=0.1,
        momentum=0.9,
        display=100,
        snapshot=5000,
        snapshot_prefix=f"{task}_{result}",
        **settings,
    )
    return f"{task}_{result}_solver.prototxt", text


def _solvers(task: str) -> Iterable[tuple[str, str]]:
    motion = task == "motion"
    from_hed = {"weights": [HED_WEIGHTS]}
    basic: dict[str, Any] = {"base_lr": 1e-7, "max_iter": 30_000, "graduated_dsn": True}
    yield _solver(task, "spatial", "HED, fine-tuned.", **from_hed, **basic)

    if motion:
        lessons = [stage(name, flow=f"flow/{name}/MPI-Sintel") for name in ("FlowNet2", "EpicFlow", "ClassicNL")]
        lessons.insert(0, stage("truth", flow="true"))
        dynamic = basic | {"base_lr": 1e-8, "max_iter": 50_000, "curriculum": lessons}
        comment, last_flow = "From true flow to ever worse estimates.", lessons[-1]["flow"]
    else:
        sets = ("FlyingChairs", "FlyingThings3D", "Monkaa", "VSB100")
        lessons = [stage(name, name, f"flow/FlowNet2/{name}") for name in sets]
        lessons.insert(0, stage("truth", sets[0], "true", base_lr=1e-7))
        for lesson in lessons[:2]:
            lesson["solver"] = {"set": ["*_scenes.scene_data_param.flow_as_objects=true"]}
        dynamic = basic | {"base_lr": 1e-8, "curriculum": lessons}
        comment, last_flow = "From flat rigid motion to real video.", lessons[-1]["flow"]
    given_flow = {"set": [f"*_scenes.scene_data_param.flow={last_flow}"]}
    yield _solver(task, "dynamic_flow", comment, **dynamic)
    if motion:
        yield _solver(task, "dynamic_rgbflow", "HED, fine-tuned on coloured flow.", **from_hed, **basic, **given_flow)
        kinds = ("rigid-2d", "rigid-3d", "non-rigid")
        easy = [stage("truth", kinds[0], "true"), *(stage(kind, kind, "dis") for kind in kinds)]
        comment = "The curriculum on three folders from `caffe-compat synthesize --motion KIND -o KIND`."
        yield _solver(task, "dynamic_flow", comment, "synthetic", **basic, curriculum=easy)
    else:
        yield _solver(task, "dynamic_rgbflow", comment, **from_hed, **dynamic)

    for encoding in ("flow", "rgbflow"):
        yield _solver(
            task,
            f"fusion_{encoding}",
            f"Joins the two trained streams, and keeps the {'spatial' if motion else 'dynamic'} one as it is.",
            weights=[f"{task}_spatial.caffemodel", f"{DYNAMIC}={task}_dynamic_{encoding}.caffemodel"],
            freeze=list(STREAM_LAYERS) if motion else [f"{DYNAMIC}*"],
            base_lr=1e-8,
            max_iter=30_000 if motion else 10_000,
            **given_flow,
        )


def files() -> dict[str, object]:
    networks = network_files() | {"multiscale_flow.prototxt": fusion("flow", shrinks=[2])}
    return networks | dict(_solvers("motion")) | dict(_solvers("objects")) | shipped.files()
