# shellcheck shell=bash
# Installing and building, for the scripts in tests/, bench/ and .ci/ to source.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# shellcheck disable=SC2034
build_packages=(gcc libc6-dev meson ninja-build pkg-config libhwloc-dev libnuma-dev libjansson-dev libxxhash-dev
    libopenmpi-dev openmpi-bin libopenblas-dev check)

# One machine needs neither ssh nor a probe of the network.
# shellcheck disable=SC2034,SC2054
local_mpirun=(mpirun --bind-to none --oversubscribe --allow-run-as-root --quiet
    --mca plm isolated --mca pml ob1 --mca btl self,vader)

# choose_blas_kernels PROGRAM: on a CPU newer than itself, OpenBLAS falls back to kernels that are three times slower.
choose_blas_kernels() {
    if [[ $(OPENBLAS_VERBOSE=2 "$1" --version 2>&1) == *Prescott* ]] && grep -qw avx2 /proc/cpuinfo; then
        export OPENBLAS_CORETYPE=${OPENBLAS_CORETYPE:-Haswell}
    fi
}

# Installs those of the given Debian packages that are missing.
install_packages() {
    local package missing=() as_root=()
    if ! command -v dpkg-query >/dev/null; then
        echo "This is not Debian or Ubuntu. Going on as if these were installed: $*" >&2
        return
    fi
    for package; do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] || missing+=("$package")
    done
    ((${#missing[@]} > 0)) || return 0
    if ((EUID != 0)); then
        command -v sudo >/dev/null || { echo "Install these as root first: ${missing[*]}" >&2; return 1; }
        as_root=(sudo)
    fi
    echo "Installing ${missing[*]}"
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" \
        >/dev/null
}

# configure FOLDER [MESON OPTION]...: always anew, so that what was installed since is found.
configure() {
    local folder=$1 again=() log
    shift
    [[ ! -f $folder/build.ninja ]] || again=(--reconfigure)
    log=$(meson setup "${again[@]}" "$@" "$folder" "$root" 2>&1) || { echo "$log" >&2; return 1; }
}
