# shellcheck shell=bash
# The Python environment of the scripts that compare with other libraries, for them to source.

# shellcheck source=tests/setup.sh
source "$(dirname "${BASH_SOURCE[0]}")/../../tests/setup.sh"

venv=${PEERS_VENV:-$root/build/peers}

# install_peers REQUIREMENT...
install_peers() {
    if [[ ! -x $venv/bin/pip ]]; then
        install_packages python3-venv
        python3 -m venv "$venv"
    fi
    "$venv/bin/pip" install --quiet "$@"
}
