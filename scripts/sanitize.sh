#!/usr/bin/env bash
# Runs every kernel under compute-sanitizer with $PYTHON, and fails on any finding or missed kernel.
# Arguments name the tools. SHARDS is the processes for each, and LOGS the folder for their output.
# FAMILY confines it to the kernels of one table in build.toml.
set -euo pipefail
cd "$(dirname "$0")/.."

(($#)) || set -- memcheck racecheck initcheck
python=${PYTHON:-python3} shards=${SHARDS:-5} logs=${LOGS:-build/sanitizer}
export PYTHONPATH=$PWD/torch-ext:$PWD/tests${PYTHONPATH:+:$PYTHONPATH}
export OMP_NUM_THREADS=1 PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin

stage() { echo "== ${SECONDS} s: $*"; }

sanitize() {
  local tool=$1 shard=$2 port=$3 options
  case $tool in
    initcheck) options=() ;; # It must see every kernel that writes.
    memcheck) options=(--kernel-name kns=normkern --padding 256) ;;
    *) options=(--kernel-name kns=normkern) ;;
  esac
  # PyTorch provokes API errors as it starts. A launch of ours that fails raises anyway.
  exec env PYTORCH_NO_CUDA_MEMORY_CACHING=1 timeout --kill-after 5 "${TIME_LIMIT:-300}" \
    compute-sanitizer --tool "$tool" "${options[@]}" --error-exitcode 1 --report-api-errors no \
    --show-backtrace device --print-limit 50 --port "$port" \
    "$python" -m sanitizer run "$logs/chosen.json" --tool "$tool" --shard "$shard" --shards "$shards" \
    ${FAMILY:+--family "$FAMILY"}
}

# Racecheck's warnings count as findings, and so does a run that ends without a summary.
is_clean() { grep -q '^finished' "$1" && grep -Eq 'SUMMARY: 0 (errors|hazards)' "$1"; }

mkdir -p "$logs"
rm -f "$logs/chosen.json"
failed=
stage survey
"$python" -m sanitizer survey "$logs/chosen.json" ${FAMILY:+--family "$FAMILY"} || failed+=" survey"

stage "$*"
names=() pids=()
trap 'kill $(jobs -p) 2>/dev/null || true' EXIT
for tool in "$@"; do
  for ((shard = 0; shard < shards; shard++)); do
    # By default all sanitizers share ten ports.
    sanitize "$tool" "$shard" $((49152 + 10 * ${#pids[@]})) &>"$logs/$tool-$shard.log" &
    names+=("$tool-$shard") pids+=($!)
  done
done

for i in "${!names[@]}"; do
  name=${names[i]} log=$logs/${names[i]}.log
  if wait "${pids[i]}" && is_clean "$log"; then
    echo "$name: clean, $(grep '^finished' "$log")"
  else
    failed+=" $name"
    echo "$name: failed after $(grep -c '^Call' "$log") calls; see $log"
    grep -B1 -v '^Call' "$log" | cut -c1-300 | sed -n '1,12p;$p' || true
  fi
done

stage "done${failed:+, but these failed:$failed}"
[[ -z $failed ]]
