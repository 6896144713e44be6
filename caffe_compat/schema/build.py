"""Compiles the .proto files into the descriptors that we ship, so that users need no protoc."""

from pathlib import Path

from caffe_compat.files import atomic_path

FOLDER = Path(__file__).parent
DESCRIPTORS = FOLDER / "caffe.binpb"


def compile_schema(target: Path) -> None:
    from grpc_tools import protoc

    sources = sorted(path.name for path in FOLDER.glob("*.proto"))
    with atomic_path(target) as draft:
        if protoc.main(["protoc", f"-I{FOLDER}", "--include_imports", f"--descriptor_set_out={draft}", *sources]):
            raise SystemExit("The schema does not compile.")


if __name__ == "__main__":
    compile_schema(DESCRIPTORS)
