#!/usr/bin/env bash
# Gives the nodes of a kind cluster this host's NVIDIA driver, and a container runtime that can hand it to pods.
#
# Usage: enable-gpu-in-kind.sh [OPTIONS] [CLUSTER]      (default: gpu-lab; safe to run again)
#
#   --node NAME            only this node; repeatable
#   --runtime cdi|nvidia   cdi (default) switches CDI on in containerd; nvidia also copies NVIDIA's
#                          container toolkit and makes it the default runtime
#   --simulate HOST        no driver: a name from `gpuplug simulate list`, or a host file
#   --driver-root DIR      where the host's driver is installed (default: /)
#
# One node advertises the real GPUs: the first worker that is picked. The others are told to offer none.
set -euo pipefail
shopt -s nullglob
export LC_ALL=C

readonly csv_dir=/etc/nvidia-container-runtime/host-files-for-container.d
readonly toolkit_config=/etc/nvidia-container-runtime/config.toml
readonly containerd_config=/etc/containerd/config.toml
readonly containerd_socket=/run/containerd/containerd.sock
readonly drop_in=/etc/containerd/conf.d/99-nvidia.toml
readonly marks=/var/lib/gpuplug/lab # in each node
readonly programs=(/usr/local/sbin /usr/local/bin /usr/sbin /usr/bin /sbin /bin)
readonly libraries=(/usr/lib64 {/usr,}/lib/{x86_64,aarch64}-linux-gnu{,/nvidia/current} /lib64 /usr/lib)

cluster=gpu-lab runtime=cdi simulate='' root='' picked=() nodes=() library_dirs=() devices=()
declare -A wanted=() # what to copy, by its path with no link among the parents

die() { printf 'enable-gpu-in-kind: %s\n' "$1" >&2 && exit "${2:-1}"; }
say() { printf '%s: %s\n' "$node" "$1"; }
inside() { docker exec "$node" "$@"; }
feed() { docker exec --interactive "$node" "$@"; }
among() { local word; for word in "${@:2}"; do [[ $word != "$1" ]] || return 0; done; return 1; }

put() { # PATH TEXT, atomically
    # shellcheck disable=SC2016
    feed sh -ec 'mkdir -p "${1%/*}"; cat >"$1.new"; mv "$1.new" "$1"' sh "$1" <<<"$2"
}

content() { inside cat "$1" 2>/dev/null || true; }

parse() {
    local names=()
    while (($#)); do
        [[ $1 != --*=* ]] || set -- "${1%%=*}" "${1#*=}" "${@:2}"
        case $1 in
            -h | --help) sed -n '2,/^set /s/^# \?//p' "$0" && exit ;;
            --node | --runtime | --simulate | --driver-root) [[ -n ${2:-} ]] || die "$1 needs a value" 2 ;;&
            --node) picked+=("$2") && shift ;;
            --runtime) runtime=$2 && shift ;;
            --simulate) simulate=$2 && shift ;;
            --driver-root) root=$2 && shift ;;
            -*) die "unknown option $1; see --help" 2 ;;
            *) names+=("$1") ;;
        esac
        shift
    done
    ((${#names[@]} < 2)) || die "name one cluster, not ${#names[@]}" 2
    cluster=${names[0]:-$cluster}
    among "$runtime" cdi nvidia || die "--runtime is '$runtime'; allowed: cdi, nvidia" 2
    if [[ -n $simulate ]]; then
        [[ $runtime == cdi && -z $root ]] || die "--simulate goes with neither --runtime nvidia nor --driver-root" 2
        check_simulated_host
    elif [[ -n $root ]]; then
        [[ -d $root ]] || die "--driver-root $root is no folder" 2
        root=$(realpath -- "$root") root=${root%/}
    fi
}

is_host_file() { [[ $simulate == */* || $simulate == *.yaml || $simulate == *.yml || $simulate == *.json ]]; }

check_simulated_host() {
    local hosts=("$(dirname "$0")"/../deviceplugin/simulation/hosts/*.yaml)
    hosts=("${hosts[@]##*/}") hosts=("${hosts[@]%.yaml}")
    if is_host_file; then
        [[ -f $simulate ]] || die "the host file $simulate does not exist" 2
    elif ((${#hosts[@]})); then # outside a checkout, the plugin judges the name
        among "$simulate" "${hosts[@]}" || die "--simulate is '$simulate'; allowed: ${hosts[*]}, or a host file" 2
    fi
    [[ ${simulate##*/} =~ ^[A-Za-z0-9][A-Za-z0-9._-]*$ ]] || die "name the host with letters, digits and ._- only" 2
}

# The host's files

is_layout() { # a folder, or a link to one, of which the node has its own
    [[ -d $root$1 && ($1 != /*/* || $1 =~ ^(/usr(/local)?|/var)?/(s?bin|lib|lib64|lib/[^/]+-linux-gnu|local|run|share)$) ]]
}

want() { # PATH: adds it, each link on the way to it, and what they lead to. Sets `real`; fails if it does not exist.
    local rest=${1#/} part target hops=0 links=()
    real=''
    while [[ -n $rest ]]; do
        part=${rest%%/*} rest=${rest:${#part}+1}
        if [[ $part == .. ]]; then
            real=${real%/*}
        elif [[ -z $part || $part == . ]]; then
            continue
        elif [[ -L $root$real/$part ]]; then
            ((++hops < 40)) || return 1
            is_layout "$real/$part" || links+=("$real/$part")
            target=$(readlink "$root$real/$part")
            [[ $target != /* ]] || real=''
            rest=$target/$rest
        else
            real+=/$part
        fi
    done
    [[ -n $real && (-f $root$real || -d $root$real) ]] && ! is_layout "$real" || return 1
    [[ $real != /dev/* && $real != /proc/* && $real != /sys/* ]] || return 1
    for part in "${links[@]}" "$real"; do wanted[$part]=1; done
    [[ -d $root$real ]] || return 0
    while IFS= read -rd '' part; do wanted[$real/$part]=1; done \
        < <(find "$root$real" -mindepth 1 \( -type f -o -type l -o -type d \) -printf '%P\0')
}

want_all() { # PATTERN...: whatever exists of them
    local IFS='' pattern path
    for pattern; do
        for path in "$root"$pattern; do want "${path#"$root"}" || true; done
    done
}

want_program() {
    local dir
    for dir in "${programs[@]}"; do want "$dir/$1" && return; done
    return 1
}

find_jetson() {
    local list kind path lists=("$root$csv_dir"/*.csv)
    [[ -e $root/etc/nv_tegra_release ]] || return 1
    ((${#lists[@]})) || die "this Jetson has no CSV lists in $root$csv_dir; install JetPack's nvidia-container package"
    want_all /etc/nv_tegra_release "$csv_dir/*.csv"
    for list in "${lists[@]}"; do
        [[ -r $list ]] || die "cannot read $list; run this with sudo"
        while IFS=, read -r kind path; do
            case ${kind,,} in lib | sym | dir) want_all "/${path#/}" ;; esac
        done < <(sed -E -e $'s/^\xef\xbb\xbf//' -e 's/(^|\s)#.*//' -e "s/[\"'\r]//g" \
            -e 's/^\s*([A-Za-z]+)\s*[,;\t]\s*/\1,/' -e 's/[,;[:space:]]+$//' "$list" && echo)
    done
}

driver_version() { # the loaded module's, or else the installed library's
    local dir
    grep -osm1 -E ' [0-9]+\.[0-9]+(\.[0-9]+)? ' "$root/proc/driver/nvidia/version" | head -1 | tr -d ' ' | grep . && return
    for dir in "${libraries[@]}"; do
        want "$dir/libnvidia-ml.so.1" && [[ $real =~ \.so\.([0-9]+\.[0-9.]+)$ ]] && echo "${BASH_REMATCH[1]}" && return
    done
    return 1
}

find_discrete() {
    local version dir path name
    version=$(driver_version) || return 1
    for dir in "${libraries[@]}"; do
        ! want "$dir/libcuda.so.$version" || library_dirs+=("${real%/*}")
    done
    if ((!${#library_dirs[@]})); then
        [[ ! -e $root/etc/nv_tegra_release ]] || return 1 # a Jetson's libraries do not carry the module's version
        die "driver $version has no libcuda.so.$version; install its compute libraries, or reboot to finish an upgrade"
    fi
    for dir in "${libraries[@]}"; do
        want_all "$dir"/{,vdpau/}"*.so.$version" "$dir"/libnvidia-{nvvm70,egl-*}'.so.*' \
            "$dir"/{nvidia/xorg,xorg/modules/{drivers,extensions,'updates/*'}}/{nvidia_drv.so,"*.so.$version"}
    done
    for dir in "${libraries[@]}"; do # the sonames and other links that lead to them
        for path in "$root$dir"/{,vdpau/,gbm/}*{nvidia,libcuda,libnv}*.so*; do
            [[ -L $path ]] && name=$(realpath -q "$path") && [[ -n ${wanted[${name#"$root"}]:-} ]] || continue
            want "${path#"$root"}" || true
        done
    done
    for name in smi debugdump persistenced cuda-mps-control cuda-mps-server imex imex-ctl; do
        want_program "nvidia-$name" || true
    done
    want_all /lib/firmware{/updates,}{"/$(uname -r)",}"/nvidia/$version/gsp*.bin" \
        {/etc,/usr/local/share,/usr/share}/{glvnd/egl_vendor.d,egl/egl_external_platform.d}'/*nvidia*' \
        {/etc,/usr/local/share,/usr/share}/{vulkan/{icd.d,implicit_layer.d},X11/xorg.conf.d,OpenCL/vendors}'/*nvidia*' \
        /usr/share/nvidia/nvoptix.bin
    [[ -d $root/dev ]] || return 0
    [[ -c $root/dev/nvidiactl ]] || die "$root/dev/nvidiactl does not exist; run \`nvidia-smi\` on the host"
    [[ -c $root/dev/nvidia-uvm ]] || die "$root/dev/nvidia-uvm does not exist; run \`sudo nvidia-modprobe -u -c=0\`"
    for path in "$root"/dev/nvidia{*,-caps/*}; do [[ ! -c $path ]] || devices+=("${path#"$root"/}"); done
}

find_toolkit() {
    local name dir
    for name in nvidia-ctk nvidia-container-runtime; do
        want_program $name || die "--runtime nvidia needs $name; install NVIDIA's container toolkit, or drop the option"
    done
    [[ -f $root$toolkit_config ]] || die "--runtime nvidia needs $root$toolkit_config; reinstall NVIDIA's toolkit"
    for name in cdi-hook container-{cli,toolkit,runtime-hook,runtime.cdi,runtime.legacy}; do
        want_program "nvidia-$name" || true
    done
    for dir in "${libraries[@]}"; do want_all "$dir/libnvidia-container*.so*"; done
}

find_files() {
    local found='' path
    if find_jetson; then found=1; fi
    if find_discrete; then found=1; fi
    [[ -n $found ]] || die "no NVIDIA driver under ${root:-/}: no /etc/nv_tegra_release and no libnvidia-ml.so.1.
Install the driver, name its folder with --driver-root, or use --simulate a100."
    [[ $runtime == cdi ]] || find_toolkit
    for path in "${!wanted[@]}"; do
        [[ -L $root$path || -r $root$path ]] || die "cannot read $root$path; run this with sudo"
    done
    printf '%s\0' "${!wanted[@]}" | sed -z 's,^/,,' | sort -z >"$scratch/files"
    # Hard links become copies: a name whose twin is on another of the node's volumes could not be linked.
    tar --create --file "$scratch/driver.tar" --directory "${root:-/}" --numeric-owner --hard-dereference \
        --no-recursion --null --files-from "$scratch/files"
}

# The cluster

find_nodes() {
    local tool listing name
    for tool in docker tar; do command -v $tool >/dev/null || die "$tool is not on PATH; install it"; done
    listing=$(docker ps --all --filter "label=io.x-k8s.kind.cluster=$cluster" \
        --format '{{.Label "io.x-k8s.kind.role"}} {{.Names}} {{.State}}') ||
        die "Docker does not answer; start it, and join the group docker or use sudo"
    while read -r _ name state; do
        [[ $state == running ]] || die "the node $name is $state; run \`docker start $name\`"
        nodes+=("$name")
    done < <(grep -E '^(worker|control-plane) ' <<<"$listing" | sort -k1,1r -k2,2V)
    ((${#nodes[@]})) || die "there is no kind cluster named '$cluster'; run \`kind create cluster --name $(printf %q "$cluster")\`"
    for name in "${picked[@]}"; do
        among "$name" "${nodes[@]}" || die "the cluster $cluster has no node '$name'; it has ${nodes[*]}" 2
    done
    ((${#picked[@]})) || picked=("${nodes[@]}")
}

find_owner() { # the node that advertises the real GPUs, in whichever cluster, even if it is stopped
    local name
    for name in $(docker ps --all --filter label=io.x-k8s.kind.cluster --format '{{.Names}}'); do
        if docker cp "$name:$marks/owner" - >/dev/null 2>&1; then echo "$name" && return; fi
    done
}

# A node

readonly no_gpus='# Written by enable-gpu-in-kind.sh: the GPUs that this node sees are not its own.
version: v1
unassigned: none'
readonly empty_ledger='{"version": 1, "epoch": "lab", "sequence": 0, "units": {}, "unassigned": "none"}'

# Every node sees the host's device files. A plugin offers only what the ledger lists, and an agent lists what the
# assignments say.
offer_nothing() {
    local assignments
    assignments=$(content /etc/gpuplug/assignments.yaml)
    if [[ -z $assignments ]]; then
        put /etc/gpuplug/assignments.yaml "$no_gpus"
    elif ! grep -qE '^unassigned: *"?none' <<<"$assignments"; then
        die "$node must offer no GPU, and has its own /etc/gpuplug/assignments.yaml; add \`unassigned: none\` to it"
    fi
    inside test -e /var/lib/gpuplug/owners.json || put /var/lib/gpuplug/owners.json "$empty_ledger"
    say "offers no GPU"
}

offer_again() {
    [[ $(content /etc/gpuplug/assignments.yaml) != "$no_gpus" ]] ||
        put /etc/gpuplug/assignments.yaml $'version: v1\nunassigned: kubernetes'
    [[ $(content /var/lib/gpuplug/owners.json) != "$empty_ledger" ]] || inside rm /var/lib/gpuplug/owners.json
}

copy_driver() {
    local path
    # A node that NVIDIA's runtime started has a filtered copy mounted here.
    if inside mountpoint -q /proc/driver/nvidia; then inside umount -R /proc/driver/nvidia; fi
    if ((${#devices[@]})); then # Docker gave the node only those that existed when it started
        tar --create --directory "${root:-/}" --numeric-owner "${devices[@]}" | feed tar -xp --skip-old-files -C /
    fi
    if feed cmp -s - $marks/files <"$scratch/files" && feed tar --compare -C / <"$scratch/driver.tar" &>/dev/null; then
        say "the driver's ${#wanted[@]} files are up to date"
        return
    fi
    # What only an earlier driver had goes, but not its folders.
    inside cat $marks/files 2>/dev/null | comm -z -23 - "$scratch/files" | sed -z s,^,/, |
        feed xargs -0r rm -f -- 2>/dev/null || true
    # So does whatever is where a link belongs: a file there makes containers fail with "device or resource busy".
    for path in "${!wanted[@]}"; do
        [[ ! -L $root$path ]] || printf '%s\0' "$path"
    done | feed xargs -0r rm -rf --one-file-system --
    feed tar --extract --preserve-permissions --keep-directory-symlink -C / <"$scratch/driver.tar"
    ((!${#library_dirs[@]})) || put /etc/ld.so.conf.d/nvidia-lab.conf "$(printf '%s\n' "${library_dirs[@]}" | sort -u)"
    inside ldconfig -X 2>/dev/null # -X: the links stay as the host has them
    inside mkdir -p $marks
    feed tee $marks/files <"$scratch/files" >/dev/null
    say "copied the driver's ${#wanted[@]} files"
}

# The dump is what containerd would start with, whether config.toml or a drop-in such as 99-nvidia.toml sets it.
configured() { inside containerd config dump 2>/dev/null | grep -E "^\s*$1 = ['\"]?$2['\"]?\$" >/dev/null; }

# containerd 2.4 has dropped the key, and before 1.7 there was none either.
has_cdi_always() {
    ! configured enable_cdi false && [[ $(inside containerd --version) =~ \ v?([0-9]+)\.[0-9]+ ]] && ((BASH_REMATCH[1] >= 2))
}

use_nvidia_runtime() {
    local config
    # Ubuntu's toolkit names ldconfig.real, which the node lacks.
    config=$(sed -E 's,^(\s*ldconfig\s*=\s*).*,\1"@/sbin/ldconfig",' "$root$toolkit_config")
    [[ $(content $toolkit_config) == "$config" ]] || put $toolkit_config "$config"
    if configured default_runtime_name nvidia; then
        say "NVIDIA's runtime is the default already"
        return
    fi
    inside nvidia-ctk runtime configure --runtime=containerd --set-as-default >&2 ||
        die "nvidia-ctk fails in $node; its output is above"
    configured default_runtime_name nvidia ||
        die "after nvidia-ctk, neither $containerd_config nor an imported $drop_in in $node makes nvidia the default"
    say "made NVIDIA's runtime the default"
}

switch_cdi_on() {
    local file=$containerd_config old new table='[plugins."io.containerd.grpc.v1.cri"]'
    if configured enable_cdi true || has_cdi_always; then
        say "CDI is on already"
        return
    fi
    if ! configured enable_cdi false; then
        [[ $runtime == nvidia ]] && return
        die "the containerd of $node knows no CDI; use a node image with containerd 1.7.2 or later, or --runtime nvidia"
    fi
    # containerd 1.7 lets an imported file replace a plugin's whole table.
    if inside grep -qsF -e "$table" -e enable_cdi $drop_in; then file=$drop_in; fi
    old=$(content "$file")
    if grep -qE '^\s*enable_cdi\s*=' <<<"$old"; then
        new=$(sed -E 's/^(\s*enable_cdi\s*=).*/\1 true/' <<<"$old")
    elif [[ $old == *"$table"* ]]; then
        new=${old/"$table"/"$table"$'\n  enable_cdi = true'}
    else
        new=$old$'\n\n'$table$'\n  enable_cdi = true'
    fi
    put "$file" "$new"
    if ! configured enable_cdi true; then
        put "$file" "$old"
        die "cannot switch CDI on in $file of $node; set enable_cdi = true in its CRI table"
    fi
    say "switched CDI on in $file"
}

# containerd makes its socket when it starts, so it does not run with what has changed since, whoever changed it.
runs_with_its_config() {
    local edited
    edited=$(inside find /etc/containerd -name certs.d -prune -o \( -name '*.toml' -o -name conf.d \) \
        -cnewer $containerd_socket -print 2>/dev/null) && [[ -z $edited ]]
}

restart_if_due() {
    ! runs_with_its_config || return 0
    inside systemctl restart containerd || die "containerd does not start; see \`docker exec $node journalctl -u containerd\`"
    say "restarted containerd"
}

# NVIDIA's own DaemonSet, with only its image swapped, answers with a variable that CDI does nothing with.
warn_of_envvar() {
    ! configured default_runtime_name nvidia || return 0
    cat <<END
Pods get their GPU through CDI here, as manifests/gpuplug.yaml sets it up. A DaemonSet that keeps the strategy envvar,
such as the two-mount one of docs/guides/jetson.md, gives them none: NVIDIA's runtime is not the default in $node.
For it, run this again with --runtime nvidia, or give it DEVICE_LIST_STRATEGY=cdi-cri and the host's /var/run/cdi.
END
}

main() {
    local node owner setting=$simulate
    find_nodes
    owner=$(find_owner)
    if [[ -z $simulate ]]; then
        [[ -z $owner ]] || among "$owner" "${nodes[@]}" ||
            die "$owner, a node of another cluster, advertises this host's GPUs; delete that cluster, or use --simulate"
        find_files
        for node in "${nodes[@]}"; do
            if [[ -z $owner ]] && among "$node" "${picked[@]}"; then owner=$node; fi
        done
        for node in "${nodes[@]}"; do [[ $node == "$owner" ]] || offer_nothing; done
        node=$owner
        put $marks/owner "This node advertises the host's GPUs."
        offer_again
    elif is_host_file; then
        setting=$marks/${simulate##*/}
    fi

    for node in "${nodes[@]}"; do
        [[ -z $simulate ]] || ! is_host_file || put "$setting" "$(<"$simulate")"
        if ! among "$node" "${picked[@]}"; then
            [[ -z $simulate || $node == "$owner" ]] || inside test -e $marks/simulated || offer_nothing
            continue
        fi
        if [[ -z $simulate ]]; then
            copy_driver
        else
            put $marks/simulated "$setting"
            among "$owner" "${nodes[@]}" || offer_again # else the real GPUs could be offered twice later
        fi
        [[ $runtime == cdi ]] || use_nvidia_runtime
        switch_cdi_on
        restart_if_due
    done

    if [[ -z $simulate ]]; then
        echo "$owner advertises the GPUs once gpuplug runs on it."
        node=$owner
        warn_of_envvar
    else
        echo "Once gpuplug is installed: kubectl -n kube-system set env daemonset/gpuplug GPUPLUG_SIMULATE=$setting"
    fi
}

parse "$@"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
main
