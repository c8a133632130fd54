"""Stand-ins for NVIDIA's container toolkit. They set containerd up and start containers."""

import shlex
import sys
from pathlib import Path

STARTED = "/var/log/nvidia-runtime-started"  # the OCI config of each container
OLD_STYLE = "/etc/old-toolkit"  # in a node, makes nvidia-ctk edit config.toml, as toolkits before 1.18 do

_FILES = {
    "usr/bin/nvidia-ctk": f"""#!/bin/sh -e
case $* in
    --version) echo "NVIDIA Container Toolkit CLI version 1.19.0" && exit ;;
    hook*) exit ;;
    "config --config-file "*" --in-place --set "*) # for a file without table headers
        value=${{6#*=}}
        case $value in true | false) ;; *) value="'$value'" ;; esac
        sed -i "/^${{6%%=*}} *=/d" "$3"
        echo "${{6%%=*}} = $value" >>"$3" && exit ;;
    "config default --output "*) : >"$4" && exit ;;
    "runtime configure --runtime=containerd --set-as-default") ;;
    *) exit 64 ;;
esac
cd /etc/containerd
new=$(sed 's/default_runtime_name = .*/default_runtime_name = "nvidia"/' config.toml && cat <<END
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.nvidia]
  runtime_type = "io.containerd.runc.v2"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.nvidia.options]
  BinaryName = "/usr/bin/nvidia-container-runtime"
  $(grep -m1 SystemdCgroup config.toml)
END
)
if [ -e {OLD_STYLE} ]; then
    echo "$new" >config.toml
else
    mkdir -p conf.d
    echo "$new" >conf.d/99-nvidia.toml
    sed -i '1i imports = ["/etc/containerd/conf.d/*.toml"]' config.toml
fi
""",
    "usr/bin/nvidia-container-runtime": f"""#!/bin/sh
for word; do
    [ "$previous" != --bundle ] || cat "$word/config.json" >>{STARTED}
    previous=$word
done
exec runc "$@"
""",
    "etc/nvidia-container-runtime/config.toml": '[nvidia-container-cli]\nldconfig = "@/sbin/ldconfig.real"\n',
}

_INJECT = shlex.join([sys.executable, "-I", str(Path(__file__).with_name("nvidia_runtime.py"))])
_INJECTING_RUNTIME = f"""#!/bin/sh
case " $* " in
    *" create "*) {_INJECT} "$@" || exit ;;
esac
exec runc "$@"
"""


def lay_out_toolkit(root, *, injects=False):
    """Only with `injects` does a container get a GPU, and that needs this checkout's Python on the node."""
    files = _FILES | {"usr/bin/nvidia-container-runtime": _INJECTING_RUNTIME} if injects else _FILES
    for name, text in files.items():
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755 if text.startswith("#!") else 0o644)
    return root
