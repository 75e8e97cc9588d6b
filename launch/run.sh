#!/usr/bin/env bash
# Runs the job with one rank on each local GPU, and exits with rank 0's code.
#
#   launch/run.sh [COMMAND] [flags]
#
# horovodrun kills its ranks 5 s after a signal, too soon to save. So this script keeps SIGTERM and Ctrl-C from it,
# and passes them to the ranks, which save at their next step.
#
#   RANKS          processes to start (default: the visible GPUs, or 1)
#   GRACE_SECONDS  how long the ranks have to save before they are killed (default: 110)
#   PYTHON         the interpreter (default: python)
set -uo pipefail
python=${PYTHON:-python}

run_one_rank() {
  local state=$1 rank=${HOROVOD_RANK:-$OMPI_COMM_WORLD_RANK} code codes
  shift
  bash -c 'echo $$ >"$0"; exec "$@"' "$state/pid.$rank" "$python" -m squad_job "$@"
  code=$?
  rm -f "$state/pid.$rank"
  echo "$code" >"$state/code.$rank"
  # When all ranks leave together, horovodrun has nobody to kill and needs no traceback to say so.
  if [[ $code =~ ^(2|130|143)$ ]]; then
    for _ in {1..100}; do
      codes=("$state"/code.*)
      ((${#codes[@]} == ${HOROVOD_SIZE:-$OMPI_COMM_WORLD_SIZE})) && exit 0
      sleep 0.2
    done
  fi
  exit "$code"
}

count_gpus() {
  if [[ -v CUDA_VISIBLE_DEVICES ]]; then
    tr ',' '\n' <<<"$CUDA_VISIBLE_DEVICES" | grep -c '^[^-]'
  else
    nvidia-smi --list-gpus 2>/dev/null | grep -c '^GPU'
  fi
}

# Waits for a signal, or for this script to be killed, then tells each rank once. Ranks may still be starting.
relay_stop() {
  local file
  while [[ ! -s $state/signal ]] && kill -0 $$ 2>/dev/null; do sleep 0.2; done
  [[ -s $state/signal ]] || echo TERM >"$state/signal"
  SECONDS=0
  while kill -0 "$launcher" 2>/dev/null; do
    for file in "$state"/pid.*; do
      [[ -s $file ]] && kill -s "$(<"$state/signal")" "$(<"$file")" 2>/dev/null && rm -f "$file"
    done
    if ((SECONDS > ${GRACE_SECONDS:-110})); then
      echo "error: The ranks did not stop in time (GRACE_SECONDS). The run will resume from its last checkpoint." >&2
      kill -TERM "$launcher"
      break
    fi
    sleep 0.2
  done
}

if [[ ${1:-} == --one-rank ]]; then
  shift
  run_one_rank "$@"
fi

ranks=${RANKS:-$(count_gpus)}
((ranks > 1)) || exec "$python" -m squad_job "$@"

if ! "$python" -c 'import horovod' 2>/dev/null; then
  echo "error: $ranks ranks need Horovod, which $python lacks. \`$python -m squad_job doctor\` prints the fix." >&2
  exit 2
fi

state=$(mktemp -d)
trap 'rm -rf "$state"' EXIT
trap 'echo TERM >"$state/signal"' TERM
trap 'echo INT >"$state/signal"' INT

set -m # Background jobs get their own process groups, which a terminal's Ctrl-C does not reach.
TF_CPP_MIN_LOG_LEVEL=${TF_CPP_MIN_LOG_LEVEL:-3} "$python" -m horovod.runner.launch -np "$ranks" \
  bash "$0" --one-rank "$state" "$@" </dev/null &
launcher=$!
relay_stop </dev/null &
relay=$!
set +m

while kill -0 "$launcher" 2>/dev/null; do wait "$launcher"; done
wait "$launcher"
launcher_code=$?
kill "$relay" 2>/dev/null

code=$(cat "$state/code.0" 2>/dev/null || echo 1)
# When one rank fails, horovodrun ends rank 0 with a signal that nobody asked for.
if ((launcher_code != 0)) && ! [[ -s $state/signal && $code =~ ^(130|143)$ ]]; then code=1; fi
exit "$code"
