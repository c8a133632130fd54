"""GPUs with the profiles of real models, as plain values.

The counts are from NVIDIA's MIG user guide and from published output of `nvidia-smi mig -lgip`. The B200's engines of
2g and above follow the GB200's. The RTX PRO 6000 is here for its media engines, with made-up ids and multiprocessors.
"""

from msgspec.structs import replace

from deviceplugin.model.attributes import GpuAttributes, MigProfile, Partition, Placement
from deviceplugin.model.inventory import Gpu, MigInstance
from deviceplugin.model.mig import Layout

ENGINES = ("multiprocessors", "copyEngines", "decoders", "encoders", "jpegEngines", "ofaEngines")
FOUR, SEVEN = range(4), range(7)


def _card(name, device, mib, *rows):
    """A row has the name, the id, the most instances, the memory slices, the starts, and then ENGINES."""
    total = max(row[3] for row in rows)
    profiles = tuple(
        MigProfile(
            number,
            profile,
            (("memory", (mib << 20) * size // total), *zip(ENGINES, engines, strict=True)),
            tuple(Placement(number, start, size) for start in starts),
            most,
        )
        for profile, number, most, size, starts, *engines in rows
    )
    attributes = GpuAttributes(profiles=profiles, pci_device_id=device)
    return Gpu(id="GPU-0", index="0", name=name, memory_bytes=mib << 20, mig_capable=True, attributes=attributes)


A100 = _card(
    "NVIDIA A100-SXM4-40GB",
    "0x20b0",
    40960,
    ("1g.5gb", 19, 7, 1, SEVEN, 14, 1, 0, 0, 0, 0),
    ("1g.5gb+me", 20, 1, 1, SEVEN, 14, 1, 1, 0, 1, 1),
    ("1g.10gb", 15, 4, 2, (0, 2, 4, 6), 14, 1, 1, 0, 0, 0),
    ("2g.10gb", 14, 3, 2, (0, 2, 4), 28, 2, 1, 0, 0, 0),
    ("3g.20gb", 9, 2, 4, (0, 4), 42, 3, 2, 0, 0, 0),
    ("4g.20gb", 5, 1, 4, (0,), 56, 4, 2, 0, 0, 0),
    ("7g.40gb", 0, 1, 8, (0,), 98, 7, 5, 0, 1, 1),
)
A30 = _card(
    "NVIDIA A30",
    "0x20b7",
    24576,
    ("1g.6gb", 14, 4, 1, FOUR, 14, 1, 1, 0, 0, 0),
    ("1g.6gb+me", 21, 1, 1, FOUR, 14, 1, 1, 0, 1, 1),
    ("2g.12gb", 5, 2, 2, (0, 2), 28, 2, 2, 0, 0, 0),
    ("2g.12gb+me", 6, 1, 2, (0, 2), 28, 2, 2, 0, 1, 1),
    ("4g.24gb", 0, 1, 4, (0,), 56, 4, 4, 0, 1, 1),
)
H100 = _card(
    "NVIDIA H100 80GB HBM3",
    "0x2330",
    81559,
    ("1g.10gb", 19, 7, 1, SEVEN, 16, 1, 1, 0, 1, 0),
    ("1g.10gb+me", 20, 1, 1, SEVEN, 16, 1, 1, 0, 1, 1),
    ("1g.20gb", 15, 4, 2, (0, 2, 4, 6), 26, 1, 1, 0, 1, 0),
    ("2g.20gb", 14, 3, 2, (0, 2, 4), 32, 2, 2, 0, 2, 0),
    ("3g.40gb", 9, 2, 4, (0, 4), 60, 3, 3, 0, 3, 0),
    ("4g.40gb", 5, 1, 4, (0,), 64, 4, 4, 0, 4, 0),
    ("7g.80gb", 0, 1, 8, (0,), 132, 8, 7, 0, 7, 1),
)
B200 = _card(
    "NVIDIA B200",
    "0x2901",
    183359,
    ("1g.23gb", 19, 7, 1, SEVEN, 18, 2, 1, 0, 1, 0),
    ("1g.23gb+me", 20, 1, 1, SEVEN, 18, 2, 1, 0, 1, 1),
    ("1g.45gb", 15, 4, 2, (0, 2, 4, 6), 30, 2, 1, 0, 1, 0),
    ("2g.45gb", 14, 3, 2, (0, 2, 4), 36, 4, 2, 0, 2, 0),
    ("3g.90gb", 9, 2, 4, (0, 4), 72, 6, 3, 0, 3, 0),
    ("4g.90gb", 5, 1, 4, (0,), 72, 8, 4, 0, 4, 0),
    ("7g.180gb", 0, 1, 8, (0,), 148, 16, 7, 0, 7, 1),
)
RTX_PRO_6000 = _card(
    "NVIDIA RTX PRO 6000 Blackwell Server Edition",
    "0x2bb5",
    97887,
    ("1g.24gb", 1, 4, 1, FOUR, 1, 1, 1, 1, 1, 0),
    ("1g.24gb+gfx", 2, 4, 1, FOUR, 1, 1, 1, 1, 1, 0),
    ("1g.24gb+me.all", 3, 1, 1, FOUR, 1, 1, 4, 4, 4, 1),
    ("1g.24gb-me", 4, 4, 1, FOUR, 1, 1, 0, 0, 0, 0),
    ("2g.48gb", 5, 2, 2, (0, 2), 2, 2, 2, 2, 2, 0),
    ("2g.48gb-me", 6, 2, 2, (0, 2), 2, 2, 0, 0, 0, 0),
    ("4g.96gb", 0, 1, 4, (0,), 4, 4, 4, 4, 4, 1),
)
L40S = Gpu(id="GPU-0", index="0", name="NVIDIA L40S", attributes=GpuAttributes(pci_device_id="0x26b9"))
CARDS = {"A100": A100, "A30": A30, "H100": H100, "B200": B200, "RTX PRO 6000": RTX_PRO_6000}


def profile_named(card, name):
    return next(profile for profile in card.attributes.profiles if profile.name == name)


def place(card, name, start):
    return next(one for one in profile_named(card, name).placements if one.start == start)


def device_name(profile, size):
    return profile if size == int(profile[0]) else f"{size}c.{profile}"


def partitioned(card, *instances):
    """MIG is on. Each instance is its profile, its start, and optionally its compute sizes. Its id is its start."""
    partitions, devices = [], []
    for name, start, *compute in instances:
        sizes = compute[0] if compute else [int(name[0])]
        own = [
            MigInstance(uuid=f"MIG-{start}-{ci}", index="", gi=start, ci=ci, profile=device_name(name, size))
            for ci, size in enumerate(sizes)
        ]
        partitions.append(Partition(start, place(card, name, start), tuple(one.uuid for one in own)))
        devices += own
    attributes = replace(card.attributes, partitions=tuple(partitions))
    return replace(card, mig_enabled=True, instances=tuple(devices), attributes=attributes)


def unlisted(card):
    """Its driver lists no profile."""
    return replace(card, attributes=replace(card.attributes, profiles=()))


def layout(counts):
    return Layout(True, tuple(sorted(counts.items())))
