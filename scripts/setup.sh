# Sourced by the other scripts. `setup [EXTRAS]` makes .venv and installs the checkout into it, and
# does so again only when the kernels or the dependencies have changed.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv

setup() {
  local stamp=$venv/installed${1:-} state
  state=$(cat "$root"/pyproject.toml "$root"/CMakeLists.txt "$root"/csrc/*/* | cksum)
  [ "$(cat "$stamp" 2>/dev/null)" = "$state" ] && return
  echo "Installing into .venv and compiling the kernels. This takes a minute or two." >&2
  [ -x "$venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$venv"
  "$venv/bin/pip" install --quiet --editable "$root${1:+[$1]}" >&2
  rm -f "$venv"/installed*
  echo "$state" | tee "$venv/installed" >"$stamp"
}
