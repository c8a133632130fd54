"""Every setting, once: its names, its kind, its default and its meaning.

To add a setting:

1. Add a field to `Settings`, next to those of its group:

       stuck_after: Annotated[float, _ours(
           "agent", "stuck-after", kinds.SECONDS, "When a pending release is reported as stuck.")] = 300

   That gives the flag `--stuck-after`, the variable `GPUPLUG_STUCK_AFTER` and the file key `gpuplug.stuckAfter`. Use
   `_named` where NVIDIA has chosen the names. The group decides which commands take the setting, and the kind
   (`kinds.py`) which values it allows. Parsing, help and completion follow from the field.
2. Read it as `settings.stuck_after`. The agent's planner sees no settings, so for it add a field to `Capabilities`,
   and fill that in `Observer._capabilities`.
3. Run `python scripts/settings_reference.py`, which rewrites docs/reference/settings.md.
4. Helm users can already set it, through the chart's `env` or `config`. If it deserves a value of its own, add that to
   manifests/helm/gpuplug/values.yaml and values.schema.json, and pass it on as a variable in the templates.
"""

import inspect
import platform
import posixpath
from collections.abc import Collection
from typing import Annotated, Any, Literal

from msgspec import Struct, structs

from deviceplugin.model.sharing import Sharing
from deviceplugin.settings import gates, kinds
from deviceplugin.settings.kinds import BOOLEAN, HOST_PATH, OPTIONAL_PATH, PATH, Kind, list_of, one_of

# Each command names the groups whose settings it takes.
Group = Literal[
    "general",
    "driver",
    "cdi",
    "plugin",
    "devices",
    "kubelet",
    "files",
    "node",
    "cluster",
    "agent",
    "mig",
    "labels",
    "dra",
    "fabric",
    "records",
    "service",
    "upgrades",
    "mps",
    "helper",
]
# A command also takes the group on the left if it names one of those on the right.
_SHARED_BY = {
    "devices": {"plugin", "dra"},
    "node": {"plugin", "cluster", "agent", "labels", "dra", "fabric"},
    "cluster": {"agent", "labels", "dra", "fabric"},
    "mig": {"agent"},
    "labels": {"agent"},
    "records": {"fabric"},
    "upgrades": {"agent", "dra", "mps"},
}

CDI_VERSIONS = ("0.3.0", "0.4.0", "0.5.0", "0.6.0", "0.7.0", "0.8.0", "1.0.0", "1.1.0")
DEFAULT_HOOK_PATH = "/usr/bin/nvidia-ctk"
DEFAULT_ANNOTATION_PREFIX = "cdi.k8s.io/"
_HOOKS = (
    "all",
    "create-symlinks",
    "enable-cuda-compat",
    "update-ldcache",
    "disable-device-node-modification",
    "update-application-profile",
    "chmod",
)
_FEATURE_FLAGS = (
    "no-additional-gids-for-device-nodes",
    "disable-ipc-discoverer",
    "disable-nvsandboxutils",
    "disable-multiple-csv-devices",
    "enable-coherent-annotations",
    "enable-explicit-driver-libraries",
)


class Setting(Struct, frozen=True):
    """How one field of `Settings` is given."""

    group: Group
    flags: tuple[str, ...]
    variables: tuple[str, ...]
    key: str | None  # in the config file
    kind: Kind
    help: str

    @property
    def name(self) -> str:
        return self.flags[0].removeprefix("--")

    def is_for(self, groups: Collection[Group]) -> bool:
        return self.group == "general" or not {self.group, *_SHARED_BY.get(self.group, ())}.isdisjoint(groups)


def _named(group: Group, names: str, kind: Kind, help: str) -> Setting:
    """A setting whose names others chose: flags, variables and file key, in order of precedence."""
    words = names.split()
    flags = tuple(word for word in words if word.startswith("--"))
    key = next((word for word in words if "." in word), None)
    return Setting(group, flags, tuple(word for word in words if word.isupper()), key, kind, help)


def _ours(group: Group, name: str, kind: Kind, help: str) -> Setting:
    """A setting of gpuplug's own, whose flag, variable and file key all follow from one name."""
    variable = "GPUPLUG_" + name.upper().replace("-", "_")
    key = "gpuplug." + name[0] + name.title().replace("-", "")[1:]
    return Setting(group, (f"--{name}",), (variable,), key, kind, help)


# fmt: off
class Settings(Struct, frozen=True, kw_only=True):
    """The value of every setting, after `resolve.py` has merged flags, variables and the config file."""

    config_file: Annotated[str, _named(
        "general", "--config-file CONFIG_FILE", OPTIONAL_PATH,
        "The config file, YAML or JSON.")] = ""
    config_choices: Annotated[str, _named(
        "general", "--config-file-srcdir CONFIG_FILE_SRCDIR", OPTIONAL_PATH,
        "A folder of config files, of which a node label picks one. Takes the place of the config file.")] = ""
    config_label: Annotated[str, _named(
        "general", "--node-label NODE_LABEL", kinds.LABEL_KEY,
        "The node label that picks the config.")] = "nvidia.com/device-plugin.config"
    default_config: Annotated[str, _named(
        "general", "--default-config DEFAULT_CONFIG", kinds.FILE_NAME, "The config of a node without that label.")] = ""
    fallback_strategies: Annotated[tuple[str, ...], _named(
        "general", "--fallback-strategies FALLBACK_STRATEGIES", list_of(one_of("named", "single", "empty")),
        "Without label or default: the file `default`, the only file, or no file.")] = ("named", "single")
    log_level: Annotated[str, _ours(
        "general", "log-level", one_of("debug", "info", "warning", "error"),
        "The least severe message that is logged.")] = "info"
    log_format: Annotated[str, _ours(
        "general", "log-format", one_of("text", "json"), "Lines for people, or one JSON object a line.")] = "text"
    metrics_address: Annotated[str, _ours(
        "service", "metrics-address", kinds.ADDRESS,
        "Where probes and metrics are served. Unset: nowhere.")] = ""
    # Its own name, because `mps` runs beside the plugin, with the same config file.
    mps_metrics_address: Annotated[str, _ours(
        "mps", "mps-metrics-address", kinds.ADDRESS,
        "Where `gpuplug mps` serves `/healthz`, `/readyz` and `/metrics`. Unset: nowhere.")] = ""
    stand_by: Annotated[bool, _ours(
        "upgrades", "stand-by", BOOLEAN,
        "While another `agent`, `dra` or `mps` runs on the node, wait to take over from it, and do not exit.")] = False

    discovery_strategy: Annotated[str, _named(
        "driver", "--device-discovery-strategy DEVICE_DISCOVERY_STRATEGY flags.deviceDiscoveryStrategy",
        one_of("auto", "nvml", "tegra"), "How GPUs are found.")] = "auto"
    driver_root: Annotated[str, _named(
        "driver", "--driver-root --nvidia-driver-root NVIDIA_DRIVER_ROOT flags.nvidiaDriverRoot", HOST_PATH,
        "Where the driver is installed on the host. Unset: it is looked for.")] = ""
    dev_root: Annotated[str, _named(
        "driver", "--dev-root --nvidia-dev-root NVIDIA_DEV_ROOT flags.nvidiaDevRoot", HOST_PATH,
        "The host folder that holds `dev/`. Unset: the driver root.")] = ""
    container_driver_root: Annotated[str, _named(
        "driver", "--driver-root-ctr-path --container-driver-root DRIVER_ROOT_CTR_PATH CONTAINER_DRIVER_ROOT "
        "flags.plugin.containerDriverRoot", OPTIONAL_PATH,
        "Where the driver root is mounted. If absent, the driver root itself is read.")] = "/driver-root"
    host_root: Annotated[str, _ours(
        "driver", "host-root", OPTIONAL_PATH,
        "Where the host's `/` is mounted. Unset: the mount of a driver root of `/`, else `/`.")] = ""
    kernel_root: Annotated[str, _ours(
        "driver", "kernel-root", PATH, "The folder that holds `sys/` and `proc/driver/`.")] = "/"
    csv_dir: Annotated[str, _ours(
        "driver", "csv-dir", HOST_PATH, "A Jetson's CSV lists, under the driver root.",
        )] = "/etc/nvidia-container-runtime/host-files-for-container.d"
    machine_type_file: Annotated[str, _named(
        "driver", "--machine-type-file GFD_MACHINE_TYPE_FILE flags.gfd.machineTypeFile", HOST_PATH,
        "The source of the label `gpu.machine`, under the kernel root.")] = "/sys/class/dmi/id/product_name"
    create_device_nodes: Annotated[bool, _ours(
        "driver", "create-device-nodes", BOOLEAN,
        "Have the host's `nvidia-modprobe` make the device nodes that are missing.")] = True
    scan_interval: Annotated[float, _ours(
        "driver", "scan-interval", kinds.SECONDS, "How often GPUs and driver files are looked at again.")] = 5
    fabric: Annotated[bool, _ours(
        "driver", "fabric", BOOLEAN,
        "A fabric attaches GPUs to this node: follow its controller, and take having no GPU for normal.")] = False
    simulate: Annotated[str, _ours(
        "driver", "simulate", OPTIONAL_PATH,
        "Use simulated hardware: a name from `gpuplug simulate list`, a host file or a recording.")] = ""
    simulate_root: Annotated[str, _ours(
        "driver", "simulate-root", OPTIONAL_PATH,
        "Where the simulated host is laid out. Unset: `simulated/HOST` in the state folder, "
        "or in `~/.cache/gpuplug` if that cannot be written.")] = ""

    hook_path: Annotated[str, _named(
        "cdi", "--nvidia-cdi-hook-path --nvidia-ctk-path NVIDIA_CDI_HOOK_PATH NVIDIA_CTK_PATH "
        "flags.plugin.nvidiaCTKPath", HOST_PATH, "The toolkit's hook program. Unset: it is looked for.")] = ""
    cdi_feature_flags: Annotated[tuple[str, ...], _named(
        "cdi", "--cdi-feature-flags CDI_FEATURE_FLAGS", list_of(one_of(*_FEATURE_FLAGS)),
        "The toolkit's feature flags.")] = ()
    cdi_disable_hooks: Annotated[tuple[str, ...], _named(
        "cdi", "--cdi-disable-hooks CDI_DISABLE_HOOKS", list_of(one_of(*_HOOKS)),
        "Hooks that specs must not name.")] = ()
    cdi_hooks: Annotated[str, _ours(
        "cdi", "cdi-hooks", one_of("auto", "toolkit", "none"),
        "Whether specs run the toolkit's hooks or use mounts alone.")] = "auto"
    cdi_prefer_host_libcuda: Annotated[bool, _ours(
        "cdi", "cdi-prefer-host-libcuda", BOOLEAN,
        "Without hooks, also mount libcuda in `/usr/local/nvidia/lib64`, ahead of an image's own.")] = True
    cdi_source: Annotated[str, _ours(
        "cdi", "cdi-source", one_of("auto", "vendor", "discover"),
        "Whether edits come from the toolkit's spec or from our own search.")] = "auto"
    cdi_max_version: Annotated[str, _ours(
        "cdi", "cdi-max-version", one_of("auto", *CDI_VERSIONS),
        "The newest CDI version that the runtime reads. `auto`: 0.5.0, and 0.6.0 for holds.")] = "auto"
    cdi_dir: Annotated[str, _ours(
        "cdi", "cdi-dir", PATH, "The CDI folder that a reboot empties.")] = "/var/run/cdi"
    cdi_static_dir: Annotated[str, _ours(
        "cdi", "cdi-static-dir", PATH, "The CDI folder that survives a reboot.")] = "/etc/cdi"

    kubelet_socket: Annotated[str, _named(
        "kubelet", "--kubelet-socket KUBELET_SOCKET", OPTIONAL_PATH,
        "The kubelet's registration socket; ours are made beside it. Empty: serve without registering.",
        )] = "/var/lib/kubelet/device-plugins/kubelet.sock"

    fail_on_init_error: Annotated[bool, _named(
        "plugin", "--fail-on-init-error FAIL_ON_INIT_ERROR flags.failOnInitError", BOOLEAN,
        "Exit 1 if no GPU is found at start. False: keep looking.")] = True
    device_list_strategy: Annotated[tuple[str, ...], _named(
        "plugin", "--device-list-strategy DEVICE_LIST_STRATEGY flags.plugin.deviceListStrategy",
        list_of(one_of("envvar", "volume-mounts", "cdi-annotations", "cdi-cri"), may_be_empty=False),
        "How the runtime is told which GPUs a container gets.")] = ("envvar",)
    device_id_strategy: Annotated[str, _named(
        "plugin", "--device-id-strategy DEVICE_ID_STRATEGY flags.plugin.deviceIDStrategy",
        one_of("uuid", "index"), "How answers name a GPU.")] = "uuid"
    pass_device_specs: Annotated[bool, _named(
        "plugin", "--pass-device-specs PASS_DEVICE_SPECS flags.plugin.passDeviceSpecs", BOOLEAN,
        "Also hand the device nodes to the kubelet.")] = False
    cdi_annotation_prefix: Annotated[str, _named(
        "plugin", "--cdi-annotation-prefix CDI_ANNOTATION_PREFIX flags.plugin.cdiAnnotationPrefix",
        kinds.ANNOTATION_PREFIX, "The key prefix of `cdi-annotations`.")] = DEFAULT_ANNOTATION_PREFIX
    gdrcopy_enabled: Annotated[bool, _named(
        "plugin", "--gdrcopy-enabled GDRCOPY_ENABLED flags.gdrcopyEnabled", BOOLEAN,
        "Give containers GDRCopy.")] = False
    gds_enabled: Annotated[bool, _named(
        "plugin", "--gds-enabled GDS_ENABLED flags.gdsEnabled", BOOLEAN,
        "Give containers GPUDirect Storage.")] = False
    mofed_enabled: Annotated[bool, _named(
        "plugin", "--mofed-enabled MOFED_ENABLED flags.mofedEnabled", BOOLEAN,
        "Give containers the InfiniBand nodes.")] = False
    imex_channel_ids: Annotated[tuple[str, ...], _named(
        "plugin", "--imex-channel-ids IMEX_CHANNEL_IDS imex.channelIDs", list_of(one_of("0")),
        "The IMEX channels that containers get.")] = ()
    imex_required: Annotated[bool, _named(
        "plugin", "--imex-required IMEX_REQUIRED imex.required", BOOLEAN,
        "Treat a missing IMEX channel as an error.")] = False
    exclude_devices: Annotated[tuple[str, ...], _ours(
        "devices", "exclude-devices", list_of(kinds.DEVICE), "GPUs that are never advertised.")] = ()
    resource_name: Annotated[str, _ours(
        "plugin", "resource-name",
        kinds.matching(r"nvidia\.com/gpu(-[a-z0-9]{1,30})?", "nvidia.com/gpu, or that with a suffix", "NAME"),
        "The resource of whole GPUs. Another name leaves `nvidia.com/gpu` to DRA.")] = "nvidia.com/gpu"
    mig_strategy: Annotated[str, _named(
        "plugin", "--mig-strategy MIG_STRATEGY flags.migStrategy", one_of("none", "single", "mixed"),
        "How MIG instances are advertised.")] = "none"
    shared_allocation_policy: Annotated[str, _named(
        "plugin", "--shared-devices-allocation-policy SHARED_DEVICES_ALLOCATION_POLICY "
        "flags.plugin.sharedDevicesAllocationPolicy", one_of("distributed", "packed"),
        "How replicas are picked: on the least or the most loaded GPU.")] = "distributed"
    mps_root: Annotated[str, _named(
        "devices", "--mps-root MPS_ROOT flags.mpsRoot", kinds.HOST_FOLDER,
        "The MPS folder, at the same path on the host and for `gpuplug mps` and `dra`.")] = "/run/nvidia/mps"
    per_device_config: Annotated[bool, _ours(
        "plugin", "per-device-config", BOOLEAN,
        "Honour `devices`, `rename` and `resources`, which NVIDIA's plugin ignores.")] = False
    disabled_checks: Annotated[tuple[str, ...], _named(
        "devices", "--disable-healthchecks DP_DISABLE_HEALTHCHECKS gpuplug.disableHealthchecks", kinds.CHECKS,
        "Xids that are ignored. `all` turns health checks off.")] = ()
    enabled_checks: Annotated[tuple[str, ...], _named(
        "devices", "--enable-healthchecks DP_ENABLE_HEALTHCHECKS gpuplug.enableHealthchecks", kinds.CHECKS,
        "Xids that take a GPU out even so. `all`: every one.")] = ()
    check_nvlink_fabric: Annotated[bool, _ours(
        "devices", "check-nvlink-fabric", BOOLEAN,
        "A GPU that has not joined its NVLink fabric is unhealthy.")] = True
    health_quiet: Annotated[float, _ours(
        "devices", "health-quiet", kinds.SECONDS,
        "How long a GPU must be free of a passing fault to return. Doubles at each relapse.")] = 30

    state_dir: Annotated[str, _ours(
        "files", "state-dir", PATH, "What survives a reboot: ledger, releases, journal.")] = "/var/lib/gpuplug"
    run_dir: Annotated[str, _ours(
        "files", "run-dir", PATH, "What a reboot ends: offers, status, env files, borrows.")] = "/run/gpuplug"
    config_dir: Annotated[str, _ours(
        "files", "config-dir", PATH, "Where `assignments.yaml` and `assignments.d/` are.")] = "/etc/gpuplug"
    hold_store: Annotated[str, _ours(
        "files", "hold-store", one_of("config", "state"),
        "The folder in whose `assignments.d/` a new hold is written. Both are read.")] = "config"
    host_etc: Annotated[str, _ours(
        "files", "host-etc", OPTIONAL_PATH,
        "Where a pod has the host's `/etc`, for the config and static CDI folders. Unset: `/etc`.")] = ""

    node_name: Annotated[str, _named(
        "node", "--node-name NODE_NAME gpuplug.nodeName", kinds.NAME,
        "This node's name. Unset: the host name.")] = ""
    kubeconfig: Annotated[str, _named(
        "cluster", "--kubeconfig KUBECONFIG gpuplug.kubeconfig", OPTIONAL_PATH,
        "Kubeconfigs, joined by `:`. Unset: the pod's service account, else `~/.kube/config`.")] = ""
    pod_name: Annotated[str, _named(
        "agent", "--pod-name POD_NAME", kinds.NAME, "The agent's own pod, if it runs in one.")] = ""
    pod_namespace: Annotated[str, _named(
        "agent", "--pod-namespace POD_NAMESPACE", kinds.NAME, "The namespace of the agent's own pod.")] = ""
    pod_resources_socket: Annotated[str, _ours(
        "kubelet", "pod-resources-socket", PATH, "The kubelet's pod-resources socket, which follows its `--root-dir`.",
        )] = "/var/lib/kubelet/pod-resources/kubelet.sock"
    proc_root: Annotated[str, _ours(
        "kubelet", "proc-root", PATH, "Where the host's processes are listed.")] = "/proc"
    no_kubernetes: Annotated[bool, _ours(
        "helper", "no-kubernetes", BOOLEAN, "Bind holds directly, on a host that has no kubelet.")] = False
    unassigned: Annotated[str, _ours(
        "agent", "unassigned", one_of("kubernetes", "dra", "none"),
        "Who gets the GPUs that no assignment names, unless `assignments.yaml` says.")] = "kubernetes"
    no_eviction: Annotated[bool, _ours(
        "agent", "no-eviction", BOOLEAN, "Evict no pod: a hold waits for the pods on its GPU to end.")] = False
    impersonate_node: Annotated[bool, _ours(
        "cluster", "impersonate-node", BOOLEAN,
        "List, watch and evict pods as the user `system:node:NAME`, who reaches no other node's.")] = False
    stuck_after: Annotated[float, _ours(
        "agent", "stuck-after", kinds.SECONDS, "When a pending release is reported as stuck.")] = 300
    # The driver may keep its samples for only 12 s.
    idle_sample_interval: Annotated[float, _ours(
        "agent", "idle-sample-interval", kinds.SECONDS_OR_ZERO,
        "How often to sample which pods and holds use their GPUs. Above 12 can miss work. 0: no idle times.")] = 10
    helper_socket: Annotated[str, _ours(
        "helper", "helper-socket", OPTIONAL_PATH,
        "The root helper's socket. Unset: the agent does everything itself.")] = ""
    memory_reserve: Annotated[int, _ours(
        "agent", "memory-reserve", kinds.SIZE, "The host memory that holds' limits may never claim.")] = 1 << 30
    journal_size: Annotated[int, _ours(
        "agent", "journal-size", kinds.SIZE, "At this size the journal drops its oldest delivered events.")] = 16 << 20
    events_url: Annotated[str, _ours(
        "agent", "events-url", kinds.URL, "Where each event is posted, until it is acknowledged.")] = ""
    events_token_file: Annotated[str, _ours(
        "agent", "events-token-file", OPTIONAL_PATH, "A file with the bearer token for that endpoint.")] = ""
    events_ca_file: Annotated[str, _ours(
        "agent", "events-ca-file", OPTIONAL_PATH, "The CA of that endpoint. Unset: the system's.")] = ""
    mig_manager: Annotated[bool, _ours(
        "agent", "mig-manager", BOOLEAN,
        "Make the MIG layout that the label `nvidia.com/mig.config` names. Leave it off beside NVIDIA's MIG manager.",
        )] = False
    mig_if_busy: Annotated[str, _ours(
        "agent", "mig-if-busy", one_of("wait", "evict"), "What a new MIG layout does about the pods in its way.",
        )] = "wait"
    auto_repair: Annotated[bool, _ours(
        "agent", "auto-repair", BOOLEAN, "Drain and reset a GPU whose fault needs a reset.")] = False
    auto_repair_limit: Annotated[int, _ours(
        "agent", "auto-repair-limit", kinds.COUNT, "The most repairs of one GPU in 24 hours.")] = 2
    auto_repair_max_faulty: Annotated[int, _ours(
        "agent", "auto-repair-max-faulty", kinds.COUNT,
        "If more of the node's GPUs than this need a reset at once, none is repaired.")] = 2
    mig_config_file: Annotated[str, _ours(
        "mig", "mig-config-file", OPTIONAL_PATH,
        "Named MIG layouts, in mig-parted's format. Unset: only the built-in names.")] = ""
    labels: Annotated[str, _ours(
        "labels", "labels", one_of("node", "file", "none"),
        "Where GPU labels go: onto the Node, into Node Feature Discovery's file, or nowhere.")] = "node"
    labels_file: Annotated[str, _named(
        "labels", "--labels-file GFD_OUTPUT_FILE flags.gfd.outputFile", PATH, "Node Feature Discovery's file.",
        )] = "/etc/kubernetes/node-feature-discovery/features.d/gfd"
    no_timestamp: Annotated[bool, _named(
        "labels", "--no-timestamp GFD_NO_TIMESTAMP flags.gfd.noTimestamp", BOOLEAN,
        "Leave the label `gfd.timestamp` out.")] = False

    feature_gates: Annotated[tuple[str, ...], _named(
        "dra", "--feature-gates FEATURE_GATES gpuplug.featureGates", list_of(gates.KIND),
        "Features beyond whole GPUs and static MIG.")] = ()
    consumable_shares: Annotated[str, _named(
        "dra", "--consumable-shares CONSUMABLE_SHARES gpuplug.consumableShares",
        kinds.matching(r"(disabled|memory|unlimited|[1-9][0-9]{0,3})?", "memory, unlimited, or a number", "MODE"),
        "How claims share a device. Needs the gate `ConsumableShares`.")] = ""
    lost_gpu_taint: Annotated[str, _ours(
        "dra", "lost-gpu-taint", one_of("NoSchedule", "NoExecute"),
        "The effect of a lost GPU's taint. `NoExecute` evicts its pods, and needs the gate `NVMLDeviceHealthCheck`.",
        )] = "NoSchedule"
    registrar_dir: Annotated[str, _named(
        "dra", "--kubelet-registrar-directory-path KUBELET_REGISTRAR_DIRECTORY_PATH", kinds.HOST_FOLDER,
        "The folder in which the kubelet looks for plugins.")] = "/var/lib/kubelet/plugins_registry"
    kubelet_plugins_dir: Annotated[str, _named(
        "dra", "--kubelet-plugins-directory-path KUBELET_PLUGINS_DIRECTORY_PATH", kinds.HOST_FOLDER,
        "Where the driver's socket is made, at the same path for the kubelet.")] = "/var/lib/kubelet/plugins"

    fabric_file: Annotated[str, _ours(
        "fabric", "fabric-file", PATH, "The back end and the pools. Read at the start.")] = "/etc/gpuplug/fabric.yaml"
    fabric_namespace: Annotated[str, _ours(
        "records", "fabric-namespace", kinds.NAMESPACE, "Where the Lease and the records are.")] = "gpuplug-fabric"
    fabric_idle: Annotated[float, _ours(
        "fabric", "fabric-idle", kinds.SECONDS, "How long a GPU stays attached after its last claim.")] = 300
    fabric_deadline: Annotated[float, _ours(
        "fabric", "fabric-deadline", kinds.SECONDS,
        "When a claim that still waits for its GPU fails. Keep it below the scheduler's 600.")] = 480
    fabric_retry: Annotated[float, _ours(
        "fabric", "fabric-retry", kinds.SECONDS, "How long a GPU that failed stays withdrawn.")] = 600
    fabric_poll: Annotated[float, _ours(
        "fabric", "fabric-poll", kinds.SECONDS, "The pause between two lists of the fabric's GPUs.")] = 60
    fabric_lease: Annotated[float, _ours(
        "fabric", "fabric-lease", kinds.SECONDS, "How long a dead leader keeps the others waiting.")] = 15
    # fmt: on

    # These have no flag and no variable.
    sharing: Sharing = Sharing()  # from the config file alone
    gpu_files_suffix: str = ""  # in the names of the state files about GPUs, to keep other hardware's files apart

    @property
    def uses_cdi(self) -> bool:
        return any(strategy.startswith("cdi-") for strategy in self.device_list_strategy)

    @property
    def allows_hooks(self) -> bool:
        return self.cdi_hooks != "none" and "all" not in self.cdi_disable_hooks

    @property
    def enabled_classes(self) -> frozenset[str]:
        switches = {
            "imex-channel": bool(self.imex_channel_ids),
            "gdrcopy": self.gdrcopy_enabled,
            "gds": self.gds_enabled,
            "mofed": self.mofed_enabled,
        }
        return frozenset(name for name, enabled in switches.items() if enabled)

    @property
    def own_node(self) -> str:
        return self.node_name or platform.node().lower()

    @property
    def own_pod(self) -> str | None:
        """NAMESPACE/NAME, if this process runs in a pod."""
        return f"{self.pod_namespace}/{self.pod_name}" if self.pod_namespace and self.pod_name else None

    @property
    def plugin_dir(self) -> str:
        socket = self.kubelet_socket or DEFAULTS["kubelet_socket"]
        return posixpath.dirname(socket) or "."


_HINTS = inspect.get_annotations(Settings)
SETTINGS: dict[str, Setting] = {
    name: hint.__metadata__[0] for name, hint in _HINTS.items() if hasattr(hint, "__metadata__")
}
DEFAULTS: dict[str, Any] = structs.asdict(Settings())
