#!/usr/bin/env bash
# `install.sh DIR TORCH` puts Windows' builds of Python, torch and our dependencies in DIR, and writes DIR/python to run
# them under Wine. It needs micromamba, and Debian's wine, wine64 and binutils-mingw-w64-x86-64.
set -euo pipefail
dir=$(realpath -m "$1")
[ -d "$dir/py" ] || micromamba create -q -y -p "$dir/py" --platform win-64 -c conda-forge python=3.11

# pip judges markers by the system that it runs on. So it would give torch Linux's CUDA packages, and leave out colorama.
pip=(python3 -m pip install -q --no-compile --target "$dir/py/Lib/site-packages" --platform win_amd64
    --python-version 3.11 --only-binary=:all:)
mapfile -t ours < <(python3 -c '
import tomllib
project = tomllib.load(open("pyproject.toml", "rb"))["project"]
extras = project["optional-dependencies"]
needs = project["dependencies"] + extras["transformers"] + extras["serve"]
print(*(each for each in needs if not each.startswith(("torch", "narrowcast"))), sep="\n")')
"${pip[@]}" --no-deps "$2" peft accelerate "triton-windows==3.7.*"
"${pip[@]}" "${ours[@]}" filelock typing-extensions sympy networkx jinja2 fsspec colorama psutil pytest

# Wine 8 lacks the random numbers that Rust extensions import, part of the C runtime, and OpenMP's NUMA calls.
printf 'LIBRARY bcryptprimitives\nEXPORTS\nProcessPrng = advapi32.SystemFunction036\n' > "$dir/random.def"
x86_64-w64-mingw32-ld --shared -e 0 "$dir/random.def" -o "$dir/py/bcryptprimitives.dll"
export WINEPREFIX=$dir/prefix WINEDEBUG=-all WINEDLLOVERRIDES="mscoree,mshtml="
wineboot -i >/dev/null 2>&1
winecfg -v win10
cat > "$dir/python" <<SCRIPT
#!/usr/bin/env bash
export WINEPREFIX="$dir/prefix" WINEDEBUG=-all WINEPATH="Z:$dir/py/Library/bin" KMP_AFFINITY=disabled
export WINEDLLOVERRIDES="mscoree,mshtml=;ucrtbase=n,b;winedbg.exe=d"
set -o pipefail
wine "$dir/py/python.exe" "\$@" 2>&1 | cat # Python does not start if its output is a file
SCRIPT
chmod +x "$dir/python"
