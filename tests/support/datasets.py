"""Small data sets, written with each format's own library, and reports on them."""

import io
import tarfile

import numpy as np
from PIL import Image

from stoker.advisor.capabilities.base import Context
from stoker.advisor.capabilities.catalog.data import DATASET
from stoker.advisor.capabilities.invoke import Call, invoke
from stoker.advisor.datasets.file_rules import Training
from stoker.advisor.datasets.judge import judge
from stoker.tools.datasets.child import gather
from stoker.tools.datasets.supervision import RaceRequest, Request


def noise(count_bytes, seed=0):
    return np.random.default_rng(seed).bytes(count_bytes)


def jpeg(width=64, height=48, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 255, (12, 16, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).resize((width, height)).save(file, "JPEG")
    return file.getvalue()


def photo(width=96, height=72, seed=0):
    """Smooth, so that decoders agree on it, and unlike itself when turned or recoloured."""
    pixels = np.random.default_rng(seed).integers(0, 255, (6, 8, 3), np.uint8)
    return Image.fromarray(pixels).resize((width, height))


def write_odd_images(folder):
    """Six that every decoder should read alike, once told to."""
    folder.mkdir(exist_ok=True)
    photo().convert("L").save(folder / "grey.jpg")
    photo().convert("CMYK").save(folder / "cmyk.jpg")
    photo().convert("RGBA").save(folder / "alpha.png")
    photo(1, 1).save(folder / "dot.png")
    deep = np.asarray(photo().convert("L")).astype(np.uint16) * 257
    Image.fromarray(deep).save(folder / "deep.png")
    exif = Image.Exif()
    exif[0x0112] = 6  # a quarter turn
    photo().save(folder / "turned.jpg", exif=exif)


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def write_images(folder, count=40, **size):
    for number in range(count):
        put(folder / f"class{number % 4}" / f"{number}.jpg", jpeg(seed=number, **size))


def write_tar(path, contents, mode="w"):
    with tarfile.open(path, mode) as archive:
        for number, content in enumerate(contents):
            for field, value in (("jpg", content), ("cls", b"%d" % number)):
                member = tarfile.TarInfo(f"{path.name.partition('.')[0]}-{number}.{field}")
                member.size = len(value)
                archive.addfile(member, io.BytesIO(value))


def write_tfrecord(path, contents):
    from tfrecord.writer import TFRecordWriter

    writer = TFRecordWriter(str(path))
    for number, content in enumerate(contents):
        writer.write({"image/encoded": (content, "byte"), "label": (number, "int")})
    writer.close()


def write_parquet(path, contents, **options):
    import pyarrow as pa
    import pyarrow.parquet as pq

    rows = [{"image": {"bytes": each, "path": "a"}, "label": n} for n, each in enumerate(contents)]
    pq.write_table(pa.Table.from_pylist(rows), path, **options)


def write_lmdb(path, contents):
    import lmdb

    with lmdb.open(str(path), map_size=1 << 28) as database, database.begin(write=True) as entries:
        for number, content in enumerate(contents):
            entries.put(b"%06d" % number, content)
        entries.put(b"__len__", b"%d" % len(contents))


def write_hdf5(path, contents):
    import h5py

    with h5py.File(path, "w") as file:
        images = file.create_dataset("images", (len(contents),), h5py.vlen_dtype(np.uint8))
        for number, content in enumerate(contents):
            images[number] = np.frombuffer(content, np.uint8)
        file["labels"] = np.arange(len(contents))


WRITERS = {
    "webdataset": (write_tar, ".tar"),
    "tfrecord": (write_tfrecord, ".tfrecord"),
    "parquet": (write_parquet, ".parquet"),
    "lmdb": (write_lmdb, ""),
    "hdf5": (write_hdf5, ".h5"),
}


def write_shards(folder, format, shards=4, samples=10, **size):
    """Returns each shard's file."""
    write, suffix = WRITERS[format]
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"part-{number:03d}{suffix}" for number in range(shards)]
    for number, path in enumerate(paths):
        write(path, [jpeg(seed=number * samples + n, **size) for n in range(samples)])
    return [path / "data.mdb" if format == "lmdb" else path for path in paths]


def write_video(path, frames, keyframe_spacing):
    import av

    with av.open(str(path), "w") as container:
        options = {"g": str(keyframe_spacing), "sc_threshold": "1000000000"}
        stream = container.add_stream("mpeg4", 25, options, width=32, height=32)
        frame = av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8))
        for number in range(frames):
            frame.pts = number
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def inspected(path, **training):
    """The report, made in this process."""
    *_, evidence = gather(Request(location=str(path)), lambda _: None)
    return judge(evidence, Training(**training))


def raced_decoders(path, image_size=32, threads=1):
    """Made in this process, but for the decoders' own."""
    race = RaceRequest(name="decoders", workers=threads, image_size=image_size, scratch="unused")
    *_, evidence = gather(Request(location=str(path), race=race), lambda _: None)
    return judge(evidence, Training(image_size=image_size))


def contenders_of(report):
    return {each.name: each for each in report.dataset.decoder_race.contenders}


def called(path, context=None, **values):
    """The report, made as the command makes it."""
    return invoke(Call(DATASET, DATASET.parse({"path": str(path), **values})), context or Context())
