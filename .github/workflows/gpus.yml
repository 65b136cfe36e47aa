name: Real GPUs

on: workflow_dispatch

permissions:
  contents: read

jobs:
  slow-suite:
    runs-on: [self-hosted, multi-gpu]
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
      - run: make gpu-report
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: gpu-report
          path: gpu-report.md
