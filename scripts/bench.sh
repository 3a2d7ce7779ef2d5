#!/bin/sh
# Usage: bench.sh FOLDER [TEXT], from the checkout. Makes the figures of docs/paper.md, and checks
# the speed targets. Every step runs, and then it fails if any did. The search and the engine are
# timed only on a TEXT, because what they fetch from a repeated story is not typical.
set -u
runs=$1/runs
model=distilbert/distilgpt2
failed=""

step() {
    printf '\n$ %s\n' "$*"
    "$@" || failed="$failed
  $*"
}

for name in softmax attention packing service harness scheduling c_kernel qvit; do
    step python "benchmarks/$name.py"
done
step qiattn bench $model --requests 60 --new-tokens 16 -o "$runs/bench"
step python benchmarks/projections.py
for context in 1024 8192 16384; do
    step qiattn project tinyllama --context $context -o "$runs/tinyllama-$context"
done
for policy in fifo priority; do
    step qiattn project tinyllama --context 1024 --host rtx-3080 --link board --shared-load 0.6 \
        --rate 10 --policy $policy -o "$runs/shared-$policy"
done
for study in ablation threshold; do
    step qiattn sweep $study ${2:+--text "$2"} -o "$runs/$study"
done
for study in overshoot negative needle; do
    step qiattn sweep $study -o "$runs/$study"
done
if [ -n "${2:-}" ]; then
    step qiattn bench HuggingFaceTB/SmolLM2-135M --workload long-8k --search --text "$2" \
        --warm-up 1 -o "$runs/search"
    step python benchmarks/search.py "$2"
    step python benchmarks/engine.py "$2"
    step qiattn sweep level --text "$2" --set level=1,4 -o "$runs/level"
fi
step qiattn sweep needle --search --set context=4000 --set retrieval=false --set difficulty=easy \
    --set questions=2 --set requests=12 -o "$runs/needle-search"
step qiattn report "$runs" -o "$1/report.html"
[ -z "$failed" ] || { echo "These failed, or missed a target:$failed" >&2; exit 1; }
