name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  all:
    runs-on: ubuntu-latest
    # Debian's kernel package supplies SoftRoCE to the QEMU guest.
    container:
      image: rust:1.95-bookworm
      # The test hosts are namespaces, which Docker's default profile forbids.
      options: --privileged
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - run: bash .ci/run
