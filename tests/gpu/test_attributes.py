from deviceplugin.model.attributes import GpuAttributes, Partition, Placement


def with_attributes(rig):
    rig.discovery.nvml.with_attributes = True
    return rig


def test_not_asked_for(make_rig):
    """Without the switch, discovery gathers no attributes."""
    assert {gpu.attributes for gpu in make_rig("mig").scan().gpus} == {GpuAttributes()}


def test_identity_and_bus(make_rig):
    """Names are NVIDIA's, and GPUs on one switch share their PCIe root."""
    attributes = [gpu.attributes for gpu in with_attributes(make_rig("h100")).scan().gpus]
    assert {(f.brand, f.architecture, f.addressing_mode, f.pci_device_id, f.iommu, f.iommufd) for f in attributes} == {
        ("Nvidia", "Hopper", "HMM", "0x2330", True, True)
    }
    assert [(f.bus_index, f.pcie_root) for f in attributes] == list(enumerate(["pci0000:18"] * 2 + ["pci0000:9a"] * 2))


def test_plain_gpu(make_rig):
    """A GPU without MIG, on a host without an IOMMU, claims neither."""
    rig = with_attributes(make_rig())
    with rig.host.changing() as machine:
        machine.iommu = machine.iommufd = False
    assert rig.scan().gpus[0].attributes == GpuAttributes(
        brand="Nvidia",
        architecture="Ada Lovelace",
        addressing_mode=None,
        pcie_root="pci0000:17",
        pci_device_id="0x26b9",
        pci_subsystem=0x185110DE,
        bus_index=0,
    )


def test_profiles_and_partitions(make_rig):
    """Profiles are reported with MIG mode on or off, and each instance with its placement."""
    split, whole = with_attributes(make_rig("mig")).scan().gpus
    profiles = {profile.name: profile for profile in whole.attributes.profiles}
    assert set(profiles) == {"1g.5gb", "1g.5gb+me", "1g.10gb", "2g.10gb", "3g.20gb", "4g.20gb", "7g.40gb"}
    assert profiles["3g.20gb"].placements == (Placement(9, 0, 4), Placement(9, 4, 4))
    assert profiles["1g.5gb"].capacities[:3] == (("memory", 4864 << 20), ("multiprocessors", 14), ("copyEngines", 1))
    placements = Placement(9, 4, 4), Placement(14, 0, 2), Placement(19, 2, 1)
    expected = [Partition(i.gi, place, (i.uuid,)) for i, place in zip(split.instances, placements, strict=True)]
    assert (list(split.attributes.partitions), whole.attributes.partitions) == (expected, ())


def test_asked_until_told(make_rig):
    """Profiles that the driver withheld are asked for again, and those that it reported are not."""
    rig, query = with_attributes(make_rig("mig")), "nvmlDeviceGetGpuInstanceProfileInfoV"
    counts = []
    for fault in ("unsupport", "support", "unsupport"):
        rig.inject(fault, "1", query)
        counts.append(len(rig.scan().gpus[1].attributes.profiles))
    assert counts == [0, 7, 7]
