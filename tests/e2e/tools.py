"""Installs ahead what the end-to-end tests would install on first use."""

from tests.e2e.cluster import DEFAULT_RUNTIME, OLD_KUBERNETES, SUITES, installed, kubernetes_programs, tools_for
from tests.e2e.driver import IS_X86, VERSIONS, driver_root, software
from tests.e2e.lab import install_kind

if __name__ == "__main__":
    for runtime in SUITES:
        tools_for(runtime)
    installed("el8", "install-sysroot.sh", last="sysroot")
    installed("docker", "install-docker.sh", tools_for(DEFAULT_RUNTIME), last="bin/docker")
    if IS_X86:
        for version in VERSIONS:
            driver_root(version)
        software()
    kubernetes_programs(OLD_KUBERNETES)
    install_kind()
