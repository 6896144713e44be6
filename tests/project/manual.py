"""What the manual's examples need to run in seconds: stand-ins for the reader's files, and shorter settings."""

import shutil
import subprocess
from pathlib import Path

import av
import numpy as np
from PIL import Image
from safetensors.numpy import save_file
from scipy.io import loadmat, savemat

from benchmarks.opencv import model_files
from caffe_compat.converters.weights.fitting import weights_of
from caffe_compat.converters.weights.formats import read_weights, write_weights
from caffe_compat.data.synthetic.scenes import Synthesizer
from caffe_compat.loading import build_net
from caffe_compat.media.flow_files import write_flow
from caffe_compat.media.images import write_image
from caffe_compat.models import PROTOTXT, ModelSource

ROOT = Path(__file__).parents[2]
SAMPLE = ROOT / "caffe_compat/sample.jpg"

_ONE_PROCESS = {"--nproc-per-node gpu": "--nproc-per-node 1"}
_TOY_FOREST = "--workers 0 --set max_iter=2 --set forest.structured_forest_param.patches=500"
_ONE_STEP = "--set 'max_iter: 1 statistics_iter: 1 test_interval: 0 workers: 0 snapshot_after_train: false'"
_SMALL_BATCH = "--set scenes.scene_data_param.batch_size=2"
_TINY_SAMPLE = "--set train_scenes.scene_data_param.batch_size=1 --set train_scenes.augment_param.crop_size=32"
# By page, each piece of text with what takes its place. A piece that is no longer on its page fails the test.
SHORTER = {
    "README.md": {"-o mine.caffemodel": "-o mine.caffemodel --iterations 2"},
    "docs/tutorial.md": {
        "cp caffe_compat/sample.jpg": "cp photo.jpg",
        "export --model hed": "export --model hed --weights ../../hed.caffemodel",  # in place of the download
    },
    "docs/detect.md": _ONE_PROCESS,
    "docs/video.md": {"camera:0": "camera:lavfi:testsrc=size=96x64", "--end 30": "--end 0.2"},
    "docs/finetune.md": {"--minutes 2": "--iterations 2", "minutes=2": "iterations=2"},
    "docs/evaluation.md": {
        "--model hed": "--model hed --weights - --weights hed.caffemodel",
        "report/hed": "report/edges",
    },
    "docs/training.md": _ONE_PROCESS
    | {
        "-iterations 500": f"{_ONE_STEP} --set bsds.augment_param.crop_size=64",
        "--data BSDS500": f"--data BSDS500 {_ONE_STEP} --set iter_size=1 --set data.augment_param.crop_size=64",
    },
    "docs/segment.md": {
        "-o streets": f"-o streets {_ONE_STEP} {_SMALL_BATCH}",
        "-weights resnet18.safetensors": "",
        "batch_size=6": f"batch_size=2 {_ONE_STEP}",
        "-iterations 2400": "",
        "-iterations 1400": "",
    },
    "docs/flownet.md": {
        "scenes 4000": "scenes 2",
        "unseen 200": "unseen 2",
        "fresh 200": "fresh 2",
        "--width 256 --height 192": "--width 128 --height 64 --jobs 1",
        "-o flownet": f"-o flownet {_ONE_STEP} {_SMALL_BATCH}",
        "-iterations 20": "-iterations 1",
    },
    "docs/forest.md": {
        "--count 500": "--count 2 --width 160 --height 128 --jobs 1",
        "-o edge_forest": f"-o edge_forest {_TOY_FOREST}",
        "-o motion_forest": f"-o motion_forest {_TOY_FOREST}",
    },
    "docs/papers/thesis.md": {
        "train -solver": f"train {_ONE_STEP} {_TINY_SAMPLE} --set lr_policy=fixed -solver",
        "-n $3": "-n 3",
        "--format jpg": "--format jpg --width 128 --height 96",
        "DAVIS videos": "DAVIS videos --height 96",
        "videos/train.txt": "DAVIS:train",  # the stand-in's videos have one mask each
        "0.125 --iterations 1000 --batch 4 --crop 160": "0.03 --iterations 1 --batch 1 --crop 32 --seeds 1",
        " --forest motion_forest.caffemodel": "",  # forest.md grows and scores one
    },
    "docs/papers/segmentation.md": {
        "--data CamVid": f"--data CamVid {_ONE_STEP} {_SMALL_BATCH}",
        "--iterations 1000 --davis-iterations 300": "--iterations 1 --davis-iterations 1 --seeds 1",
    },
}


class StandIns:
    """The files that the examples speak of. Each group is made once, when a page first names one of its files."""

    def __init__(self, store, shared):
        self.store, self.shared, self.wild = store, shared, shared / "caffe/wild"

    def provide(self, folder, code):
        groups = {
            self.own_files: ("photo.jpg", "pictures", "labels", "frames", "clip.", "street.mp4", "old_script.py"),
            self.hed: ("deploy.prototxt", "hed.caffemodel", "two_stream/motion_spatial"),
            self.vgg: ("vgg16.safetensors",),
            self.sintel: ("MPI-Sintel",),
            self.data_sets: ("BSDS500", "CamVid", "DAVIS"),
            self.ssd: ("MobileNetSSD",),
            self.opencv_models: ("age_net",),
            self.flownet: ("FlowNet2-S",),
            self.nvcaffe: ("nvcaffe.",),
        }
        (folder / "prototxt").symlink_to(PROTOTXT)
        for make in (make for make, names in groups.items() if any(name in code for name in names)):
            if not (made := self.store / make.__name__).exists():
                (draft := self.store / f"{make.__name__}.draft").mkdir()
                make(draft)
                draft.rename(made)
            shutil.copytree(made, folder, symlinks=True, dirs_exist_ok=True)

    def own_files(self, folder):
        """A square moves over the sample photo, and its masks are the labels."""
        photo = Image.open(SAMPLE).resize((192, 128))
        photo.save(folder / "photo.jpg")
        for index in range(3):
            frame, mask, box = photo.copy(), Image.new("L", photo.size), (40 + 4 * index, 30, 100 + 4 * index, 90)
            frame.paste(photo.crop((120, 60, 180, 120)), box)
            mask.paste(255, box)
            for picture, places in ((frame, ("pictures", "frames", "more/images")), (mask, ("labels", "more/labels"))):
                for place in places:
                    _save(picture, folder / place / f"{index}.png")
        for name in ("clip.mp4", "clip.mkv", "street.mp4"):
            with av.open(str(folder / name), "w") as video:
                stream = video.add_stream("mpeg4", rate=10, width=photo.width, height=photo.height)
                for path in sorted(folder.glob("frames/*")):
                    video.mux(stream.encode(av.VideoFrame.from_image(Image.open(path))))
                video.mux(stream.encode())
        (folder / "old_script.py").write_text("import caffe\nprint(caffe.TEST)\n")

    def hed(self, folder):
        """HED's own prototxt, the trained stand-in for its weights, and the tutorial's edit."""
        shutil.copy(self.wild / "s9xie+hed/examples/hed/deploy.prototxt", folder)
        for name in ("hed.caffemodel", "hed_pretrained_bsds.caffemodel"):
            (folder / name).symlink_to(self.shared / "hed/hed_standin.caffemodel")
        (folder / "edited.prototxt").write_text(edited_hed())

    def vgg(self, folder):
        """HED's trunk is a VGG-16. It gets torchvision's names."""
        blobs = read_weights(self.shared / "hed/hed_standin.caffemodel").blobs
        trunk = [each for name, each in blobs.items() if name.startswith("conv")]
        places = (0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28)
        tensors = {
            f"features.{place}.{part}": blob.ravel() if part == "bias" else blob
            for place, layer in zip(places, trunk, strict=True)
            for part, blob in zip(("weight", "bias"), layer, strict=True)
        }
        save_file(tensors, folder / "vgg16.safetensors")

    def data_sets(self, folder):
        """A few pictures of each, made smaller. Their test splits are copies of training pictures."""
        data = self.shared / "data"
        for split in ("train", "val", "test"):
            for picture in sorted(data.glob("BSDS500/data/images/train/*.jpg"))[:2]:
                _save(_shrunk(picture), folder / "BSDS500/data/images" / split / picture.name)
                truth = loadmat(data / f"BSDS500/data/groundTruth/train/{picture.stem}.mat", simplify_cells=True)
                regions = [{"Segmentation": each["Segmentation"][::2, ::2]} for each in truth["groundTruth"]]
                (place := folder / "BSDS500/data/groundTruth" / split).mkdir(parents=True, exist_ok=True)
                savemat(place / f"{picture.stem}.mat", {"groundTruth": np.array([regions], object)})
            for kind in ("", "annot"):
                for picture in sorted(data.glob(f"CamVid/train{kind}/*"))[:2]:
                    _save(_shrunk(picture, 4), folder / f"CamVid/{split}{kind}" / picture.name)
        videos = {"train": "bear hike bmx-bumps car-turn mallard-water", "val": "bus"}
        for split, names in videos.items():
            (index := folder / "DAVIS/ImageSets/480p").mkdir(parents=True, exist_ok=True)
            (index / f"{split}.txt").write_text("\n".join(names.split()))
            for name in names.split():
                for kind, count in (("JPEGImages", 3), ("Annotations", 1)):
                    for picture in sorted(data.glob(f"DAVIS/{kind}/480p/{name}/*"))[:count]:
                        _save(_shrunk(picture, 4), folder / picture.relative_to(data))

    def sintel(self, folder):
        """Two synthetic scenes in its layout. Their true flow also stands in for each method's."""
        for index in range(2):
            scene, video = Synthesizer(size=(48, 64), effects=False).scene(index), f"video_{index}"
            for number, frame in enumerate(scene.frames, 1):
                write_image(folder / f"MPI-Sintel/training/clean/{video}/frame_{number:04}.png", frame)
            estimates = (f"flow/{method}/MPI-Sintel/clean" for method in ("FlowNet2", "EpicFlow", "ClassicNL"))
            for place in ("MPI-Sintel/training/flow", *estimates):
                write_flow(folder / place / video / "frame_0001.flo", scene.flow)

    def ssd(self, folder):
        _seeded(self.wild / "chuanqi305+MobileNet-SSD/deploy.prototxt", folder, "MobileNetSSD_deploy.caffemodel")
        (folder / "deploy.prototxt").rename(folder / "MobileNetSSD_deploy.prototxt")
        (folder / "labelmap.txt").write_text("".join(f"class {number}\n" for number in range(20)))

    def opencv_models(self, folder):
        for script, *names in (
            ("face", "face.prototxt", "res10_300x300_ssd_iter_140000.caffemodel"),
            ("age", "age_deploy.prototxt", "age_net.caffemodel"),
            ("colorize", "colorization_deploy_v2.prototxt", "colorization_release_v2.caffemodel"),
        ):
            prototxt, weights = model_files(script, folder)
            shutil.copy(prototxt, folder / names[0])
            weights.rename(folder / names[1])
        np.save(folder / "pts_in_hull.npy", np.random.default_rng(0).uniform(-100, 100, (313, 2)))

    def flownet(self, folder):
        template = self.wild / "cdancette+flownet-tools/models/FlowNet2-S/FlowNet2-S_deploy.prototxt.template"
        _seeded(template, folder, "FlowNet2-S_weights.caffemodel.h5")

    def nvcaffe(self, folder):
        shutil.copy(PROTOTXT / "edges/deploy.prototxt", folder / "nvcaffe.prototxt")
        shutil.copy(ROOT / "weights/edges.caffemodel", folder / "nvcaffe.caffemodel")


def edited_hed():
    """What the tutorial's `sed` makes of HED's prototxt."""
    tutorial = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
    command = tutorial[tutorial.index("sed -e") : tutorial.index(" > edited.prototxt")]
    return subprocess.check_output(["bash", "-c", command], cwd=PROTOTXT / "hed", text=True)


def _seeded(prototxt, folder, weights):
    shutil.copy(prototxt, folder)
    write_weights(folder / weights, weights_of(build_net(ModelSource.find(prototxt, random_weights=True))[0]))


def _shrunk(path, step=2):
    return Image.fromarray(np.asarray(Image.open(path))[::step, ::step])


def _save(picture, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    picture.save(path)
