"""Uses pycaffe as people do, and saves all that it sees: script.py OUT.npz, in an empty folder.

real_caffe.npz is what it gave under BVLC Caffe 1.0.
"""

import sys

import caffe
import numpy as np
from caffe import layers as L
from caffe import params as P
from caffe.coord_map import coord_map_from_to, crop
from caffe.proto import caffe_pb2
from google.protobuf import text_format

seen = {}
random = np.random.RandomState(0)


def note(key, value):
    seen[key] = np.array(value)


def write(name, *parts):
    with open(name, "w") as file:  # noqa: PTH123
        file.write("\n".join(map(str, parts)))
    return name


def randomise(net):
    for blobs in net.params.values():
        for blob in blobs:
            blob.data[...] = random.uniform(0.1, 0.6, blob.data.shape) * random.choice([-1, 1], blob.data.shape)


def note_all(key, net, diffs=True):
    for name, blob in net.blobs.items():
        note(f"{key} data {name}", blob.data)
        if diffs:
            note(f"{key} diff {name}", blob.diff)
    for name, blobs in net.params.items():
        for index, blob in enumerate(blobs):
            note(f"{key} weights {name} {index}", blob.data)
            note(f"{key} gradient {name} {index}", blob.diff)


def branching():
    n = caffe.NetSpec()
    n.data = L.Input(shape={"dim": [2, 3, 7, 9]})
    n.conv = L.Convolution(n.data, num_output=4, kernel_size=3, pad=3)
    n.relu = L.ReLU(n.conv, in_place=True)
    pooled = L.Pooling(n.relu, pool=P.Pooling.AVE, kernel_size=2, stride=2)
    n.up = L.Deconvolution(pooled, convolution_param={"num_output": 3, "kernel_size": 4, "stride": 2})
    n.cropped = crop(n.up, n.data)
    n["sum-both"] = L.Eltwise(n.cropped, n.data, coeff=[1, -0.5])
    n.fc = L.InnerProduct(n.relu, num_output=3)
    n.a, n.b = L.Slice(n.fc, ntop=2, slice_point=1)
    n.silence = L.Silence(n.a, ntop=0)
    return n.to_proto()


def nets():
    caffe.set_mode_cpu()
    proto = caffe_pb2.NetParameter()
    text_format.Merge(str(branching()), proto)
    note("netspec", [" ".join([each.name, each.type, *each.bottom, *each.top]) for each in proto.layer])
    note("offset", list(proto.layer[5].crop_param.offset))
    net = caffe.Net(write("net.prototxt", "force_backward: true", proto), caffe.TEST)
    note("names", [*net.blobs, *net.params, *net._layer_names, *net.inputs, *net.outputs])
    note("wiring", [" ".join(net.bottom_names[name] + net.top_names[name]) for name in net.layer_dict])
    note("types", [layer.type for layer in net.layers])
    randomise(net)
    held = net.blobs["conv"].data
    outputs = net.forward(blobs=["fc"], data=random.randn(2, 3, 7, 9))
    note("returned", sorted(outputs))
    note("held", held)
    for _ in range(2):  # weights' gradients add up
        net.backward(**{name: random.randn(*net.blobs[name].data.shape) for name in net.outputs})
    note_all("whole", net)

    net.clear_param_diffs()
    net.blobs["conv"].data[:, 0] *= -2
    net.params["up"][0].data[...] *= 0.5
    note("part returned", list(net.forward(start="relu", end="up")))
    net.blobs["up"].diff[...] = 1
    note("part gradient", net.backward(start="up", end="up")["Pooling1"])
    note_all("part", net)

    samples = random.randn(5, 3, 7, 9)
    note("forward_all", net.forward_all(data=samples)["b"])
    net.blobs["data"].reshape(3, 3, 7, 9)
    net.reshape()
    note("reshaped", [[blob.num, blob.channels, blob.height, blob.width, blob.count] for blob in net.blobs.values()])
    net.save("a.caffemodel")
    net.save_hdf5("a.h5")
    twin = caffe.Net("net.prototxt", caffe.TEST)
    twin.share_with(net)
    net.params["fc"][1].data[...] = 3
    others = [caffe.Net("net.prototxt", "a.caffemodel", caffe.TEST), caffe.Net("net.prototxt", 1, weights="a.h5"), twin]
    note("others", [other.forward(data=samples[:2])["b"] for other in others])
    plain = caffe.Net(write("plain.prototxt", proto), "a.caffemodel", caffe.TEST)
    plain.forward(data=samples[:2])
    note("no backward", plain.backward(**{name: np.ones(plain.blobs[name].data.shape) for name in net.outputs})["data"])


def losses():
    n = caffe.NetSpec()
    n.data, n.label = L.MemoryData(batch_size=2, channels=2, height=1, width=3, ntop=2)
    n.frozen = L.InnerProduct(n.data, num_output=4, param=[{"lr_mult": 0}, {"lr_mult": 0}])
    n.fc = L.InnerProduct(n.frozen, num_output=3, loss_weight=0.25)
    n.loss = L.SoftmaxWithLoss(n.fc, n.label, loss_weight=2)
    n.unused = L.InnerProduct(n.fc, num_output=1)
    net = caffe.Net(write("loss.prototxt", n.to_proto()), caffe.TRAIN)
    randomise(net)
    arrays = random.randn(4, 2, 1, 3).astype(np.float32), np.array([0, 2, 1, 1], np.float32)
    net.set_input_arrays(*arrays)
    note("losses", [net._forward(0, len(net.layers) - 1) for _ in range(3)])
    net.backward()
    note("loss weights", [f"{name} {weight}" for name, weight in net.blob_loss_weights.items()])
    net.blobs["label"].reshape(2)  # BVLC Caffe gives it four axes once it has run
    note_all("loss", net)


def solvers():
    n = caffe.NetSpec()
    n.x, n.y = L.Python(module="my_layers", layer="Samples", ntop=2)
    n.fc = L.InnerProduct(n.x, num_output=2)
    n.gain = L.Python(n.fc, module="my_layers", layer="Gain", param_str="1.5")
    n.loss = L.Python(n.gain, n.y, module="my_layers", layer="SquareLoss", loss_weight=0.5)
    write("python.prototxt", n.to_proto())
    settings = 'base_lr: 0.05 momentum: 0.8 lr_policy: "step" stepsize: 3 gamma: 0.5 weight_decay: 0.01 max_iter: 6'
    tests = 'test_iter: 2 test_interval: 2 snapshot_prefix: "run" solver_mode: CPU'
    for make in (caffe.SGDSolver, caffe.NesterovSolver, caffe.AdamSolver, caffe.get_solver):
        solver = make(write("solver.prototxt", 'net: "python.prototxt" type: "AdaDelta"', settings, tests))
        key = make.__name__
        for blob in solver.net.params["fc"]:
            blob.data[...] = random.randn(*blob.data.shape)
        solver.net.layers[0].random.seed(7)
        solver.step(3)
        note_all(key, solver.net, diffs=False)
        note(f"{key} tested", solver.test_nets[0].blobs["loss"].data)
        note(f"{key} test forward", solver.test_nets[0].forward()["loss"])
        solver.snapshot()
        solver.solve()
        note(f"{key} solved", solver.net.params["fc"][0].data)
        solver.restore("run_iter_3.solverstate")
        note(f"{key} restored", [solver.iter, solver.param.max_iter, solver.net.params["gain"][0].data[0]])

    n = caffe.NetSpec()
    n.x, n.y = L.Input(shape=[{"dim": [2, 3]}, {"dim": [2, 2]}], ntop=2)
    n.loss = L.EuclideanLoss(L.InnerProduct(n.x, num_output=2, name="fc"), n.y)
    write("fed.prototxt", n.to_proto())
    solver = caffe.SGDSolver(write("solver.prototxt", 'net: "fed.prototxt"', settings))
    for _ in range(3):
        for name in solver.net.inputs:
            solver.net.blobs[name].data[...] = random.randn(*solver.net.blobs[name].data.shape)
        solver.step(1)
    note_all("fed", solver.net, diffs=False)


def pictures():
    picture = random.rand(12, 15, 3).astype(np.float32)
    transformer = caffe.io.Transformer({"data": (1, 3, 17, 20)})
    transformer.set_transpose("data", (2, 0, 1))
    transformer.set_channel_swap("data", (2, 1, 0))
    transformer.set_raw_scale("data", 255)
    transformer.set_mean("data", np.array([104.0, 117.0, 123.0]))
    transformer.set_input_scale("data", 0.02)
    note("preprocessed", transformer.preprocess("data", picture))
    note("deprocessed", transformer.deprocess("data", transformer.preprocess("data", picture)))
    note("resized", caffe.io.resize_image(random.rand(6, 7, 5), (9, 4)))
    note("oversampled", caffe.io.oversample([picture], (7, 8)))
    note("blobproto", list(caffe.io.array_to_blobproto(picture, -picture).SerializeToString()))
    note("datum", list(caffe.io.array_to_datum((picture * 255).astype(np.uint8), 4).SerializeToString()))
    classifier = caffe.Classifier("plain.prototxt", "a.caffemodel", image_dims=(12, 15), raw_scale=2.0)
    note("classified", classifier.predict([picture, picture[::-1]], oversample=False))


def python_weights():
    n = caffe.NetSpec()
    n.x = L.Input(shape={"dim": [2, 3]})
    n.gain = L.Python(n.x, module="my_layers", layer="Gain", param_str="1.5")
    n.counted = L.Python(n.gain, module="my_layers", layer="Counter")
    write("counter.prototxt", "force_backward: true", n.to_proto())
    net = caffe.Net("counter.prototxt", caffe.TRAIN)
    net.blobs["x"].data[...] = random.randn(2, 3)
    net.layers[1].blobs[0].data[...] = 4
    net.params["counted"][0].data[...] += 10
    for number in range(3):
        net.forward()
        net.backward(counted=random.randn(2, 3))
        note_all(f"python weights {number}", net)
        note(f"own blobs {number}", [net.layers[1].blobs[0].diff, net.layers[2].blobs[0].data])
        net.params["gain"][0].data[...] *= 2
    net.save("counter.caffemodel")
    net.layers[1].blobs[0].data[...] = 0
    net.copy_from("counter.caffemodel")
    note("python copied", [net.layers[1].blobs[0].data, net.layers[2].held])
    twin = caffe.Net("counter.prototxt", caffe.TRAIN)
    twin.params["gain"][0] = net.params["gain"][0]
    net.layers[1].blobs[0].data[...] = -3
    note("python shared", twin.forward(x=np.ones((2, 3)))["counted"])


def dummy_inputs():
    n = caffe.NetSpec()
    n.x, n.y = L.DummyData(shape=[{"dim": [2, 3]}, {"dim": [2, 2]}], data_filler={"value": 0.5}, ntop=2)
    n.fc = L.InnerProduct(n.x, num_output=2)
    n.relu = L.ReLU(n.fc, in_place=True)
    n.loss = L.EuclideanLoss(n.relu, n.y)
    write("dummy.prototxt", "force_backward: true", n.to_proto())
    net = caffe.Net("dummy.prototxt", caffe.TRAIN)
    randomise(net)
    for name in ("x", "fc"):
        net.blobs[name].data[...] = random.randn(*net.blobs[name].data.shape)
    net.blobs["fc"].diff[...] = random.randn(2, 2)
    net.backward(start="relu", end="fc")
    note_all("backward first", net)
    net.forward()
    note_all("dummy", net, diffs=False)

    settings = 'base_lr: 0.1 momentum: 0.8 lr_policy: "step" stepsize: 2 gamma: 0.5 weight_decay: 0.01'
    solver = caffe.SGDSolver(write("solver.prototxt", 'net: "dummy.prototxt" solver_mode: CPU', settings))
    solver.net.blobs["x"].data[...] = random.randn(2, 3)
    solver.step(1)
    solver.net.share_with(net)
    solver.step(1)
    for _ in range(2):
        if hasattr(solver, "apply_update"):  # added after 1.0, in which a step is the same
            solver.net.clear_param_diffs()
            solver.net.forward()
            solver.net.backward()
            solver.apply_update()
        else:
            solver.step(1)
    note("updated", [solver.iter, *net.params["fc"][0].data.flat, *solver.net.params["fc"][0].diff.flat])


def statistics():
    n = caffe.NetSpec()
    n.x = L.Input(shape={"dim": [4, 3]})
    n.norm = L.BatchNorm(n.x)
    n.scaled = L.Scale(n.norm, in_place=True, bias_term=True)
    net = caffe.Net(write("norm.prototxt", "force_backward: true", n.to_proto()), caffe.TRAIN)
    for _ in range(2):
        net.forward(x=random.randn(4, 3))
        net.backward(norm=random.randn(4, 3))
    note_all("statistics", net)


def internals():
    net = caffe.Net("loss.prototxt", caffe.TRAIN)
    note("private", [*net._blob_loss_weights, *net._outputs, *net._top_ids(3), *net._bottom_ids(4), len(net._blobs)])
    note("classes", [isinstance(net.params["fc"], caffe._caffe.BlobVec), isinstance(net, caffe.pycaffe.Net)])
    net.save("loss.caffemodel")
    for name in ("loss.caffemodel", "run_iter_3.caffemodel"):
        with open(name, "rb") as file:  # noqa: PTH123
            saved = caffe_pb2.NetParameter.FromString(file.read()).layer
        note(f"{name} wiring", [" ".join([each.name, each.type, *each.bottom, *each.top]) for each in saved])
        note(f"{name} settings", [[each.inner_product_param.num_output, len(each.blobs), each.phase] for each in saved])

    data = L.Input()
    down = L.Convolution(data, kernel_size=[3, 5, 2], stride=[1, 2, 3], pad=[0, 4, 1], dilation=2)
    up = L.Deconvolution(L.ReLU(down), convolution_param={"kernel_size": 4, "stride": 2, "pad": 1})
    pooled = L.Pooling(L.Crop(data, up, offset=3), kernel_size=3, stride=2)
    for number, pair in enumerate([(up, data), (data, up), (pooled, up), (down, pooled)]):
        note(f"coordinates {number}", np.hstack(coord_map_from_to(*pair)).astype(float))


for part in (nets, losses, solvers, pictures, python_weights, dummy_inputs, statistics, internals):
    part()
np.savez_compressed(sys.argv[1], **seen)
