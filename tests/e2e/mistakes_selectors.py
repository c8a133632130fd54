"""Random selectors, right and wrong, and the devices on which they are tried."""

GPU, SIZES = "device.attributes['gpu.nvidia.com']", "device.capacity['gpu.nvidia.com']"


def _device(name, product, capability, memory, **more):
    attributes = {"productName": {"string": product}, "cudaComputeCapability": {"version": capability}}
    attributes["resource.kubernetes.io/pcieRoot"] = {"string": f"pci0000:{name[-1]}0"}
    return {"name": name, "attributes": attributes | more, "capacity": {"memory": {"value": memory}}}


DEVICES = [
    _device("gpu-0", "NVIDIA A100-SXM4-40GB", "8.0.0", "40Gi", numa={"int": 0}, ecc={"bool": True}),
    _device("gpu-1", "NVIDIA H100 PCIe", "9.0.0", "81559Mi", numa={"int": 1}, ecc={"bool": False}),
    _device("gpu-2", "Tesla T4", "7.5.0", "15Gi", numa={"int": 3}, ecc={"bool": True}, profile={"string": "1g.5gb"}),
]

# Each <name> is replaced by one of its forms. A form that is listed twice comes twice as often.
_GRAMMAR = {
    "selector": ["<test>", "<test>", "<logic>"],
    "logic": [
        "(<selector> && <selector>)",
        "(<selector> || <selector>)",
        "!(<selector>)",
        "(<test> ? <test> : <test>)",
        "cel.bind(g, <attributes>, g.<name> <equals> <literal> || <test>)",
        "cel.bind(unused, <any>, <test>)",
    ],
    "test": [
        "<any> <equals> <literal>",
        "<literal> <equals> <any>",
        "<any> in [<text>, <text>]",
        "<any> <order> <literal>",
        "<string> <equals> <text>",
        "<string>.<text-test>(<text>)",
        "<string>.matches(<pattern>)",
        "<string>.split(' ').<macro>(word, word.<text-test>(<text>))",
        "[<text>, <text>].<macro>(part, <string>.contains(part))",
        "[0, 1, 2].filter(n, n <order> <int>).size() <order> 1",
        "[1, 2].map(n, n * <int>)[1] <order> 2",
        "<attributes>.<macro>(key, key.startsWith('p'))",
        "<int> <order> <number>",
        "<int> <equals> <number>",
        "<int> in [1, 3]",
        "<version>.<compared>(<semver>)",
        "<version>.compareTo(<semver>) <order> 0",
        "<version> <equals> <semver>",
        "<size>.<compared>(<quantity>)",
        "<size>.compareTo(<quantity>) <order> 0",
        "<size> <equals> <quantity>",
        "has(<attributes>.<name>)",
        "'<name>' in <attributes>",
        "'<domain>' in device.attributes",
        "<attributes>.?<name>.hasValue()",
        "<attributes>[?'<name>'].orValue(<literal>) <equals> <literal>",
        "device.attributes[?'<domain>'].<name>.hasValue()",
        "device.attributes[?'<domain>'].hasValue()",
        "device.driver <equals> '<domain>'",
        f"!{GPU}.ecc",
        f"({GPU}.<name> && true)",
        "<rare>",
    ],
    "rare": ["<string>.indexOf('A') > 2", "<size>.asInteger() > 100", "string(<int>) == '1'"],
    "any": ["<attributes>.<name>", "<attributes>['<name>']"],
    "attributes": [GPU] * 5 + ["device.attributes['<domain>']"],
    "domain": ["gpu.nvidia.com", "nvidia.com", "resource.kubernetes.io"],
    "name": ["productName", "cudaComputeCapability", "numa", "ecc"] * 2 + ["profile", "memory", "pcieRoot"],
    "string": [f"{GPU}.productName"] * 3
    + [f"{GPU}.productName.lowerAscii()", f"{GPU}.?profile.orValue('')", "(<string> + '.?x')", "<any>"],
    "int": [f"{GPU}.numa"] * 3 + ["(<int> <arithmetic> <digit>)", "<version>.major()", "size(<string>)", "<any>"],
    "version": [f"{GPU}.cudaComputeCapability"] * 5 + ["<any>"],
    "size": [f"{SIZES}.memory"] * 4 + [f"{SIZES}.?shares.orValue(<quantity>)", f"{SIZES}.shares"],
    "literal": ["<text>", "<number>", "true", "<semver>"],
    "text": ["'Tesla T4'", '"A100"', "'NVIDIA'", "'h100'", "'8.0'", "'1g.5gb'", "''", r"'A\x3100'", "'''T4'''"],
    "pattern": [r"'[AH]\\d+'", r"r'^\w+ T\d$'", "'(?i)pcie'", "'[[:upper:]]{6}'", r"r'\.?x$'", "'(.*)*GB'"],
    "number": ["<digit>"] * 5 + ["0x3", "-1", "1.0"],
    "digit": ["0", "1", "2", "8"],
    "semver": [f"semver('{text}')" for text in ("8.0.0", "7.5.0", "7.10.0", "9.0.0", "8.6.0", "7.5", "v8.0.0")],
    "quantity": [f"quantity('{text}')" for text in ("40Gi", "40960Mi", "42G", "80Gi", "1.6e10", "0.5Ti", "40GB")],
    "equals": ["==", "==", "!="],
    "order": ["< ", "<=", ">", ">="],
    "arithmetic": ["+", "-", "*", "/", "%"],
    "compared": ["isGreaterThan", "isLessThan"],
    "text-test": ["contains", "startsWith", "endsWith"],
    "macro": ["exists", "all", "exists_one"],
}


def random_selector(random, text="<selector>"):
    while name := next((name for name in _GRAMMAR if f"<{name}>" in text), None):
        text = text.replace(f"<{name}>", random.choice(_GRAMMAR[name]), 1)
    return text
