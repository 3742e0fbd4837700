name: KVM

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  compat-tests:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false

      # Without hardware KVM the suite would fall back to the emulated rig, which is not what this job is for.
      - name: Grant access to /dev/kvm
        run: |
          grep -qwE 'vmx|svm' /proc/cpuinfo
          echo 'KERNEL=="kvm", MODE="0666"' | sudo tee /etc/udev/rules.d/99-kvm.rules
          sudo udevadm control --reload-rules
          sudo udevadm trigger --settle --name-match=kvm
          test -w /dev/kvm

      - name: Allow the suite its user namespaces
        run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0

      - name: Install Rust and packages
        id: tools
        run: |
          rustup update --no-self-update stable
          rustup default stable
          scripts/install-packages test
          echo "versions=$({ gcc --version; python3 --version; } | sha256sum | cut -c1-16)" >>"$GITHUB_OUTPUT"

      - name: Cache the kernel, the images and the Python environment
        uses: actions/cache@v4
        with:
          path: ~/.cache/bulkhead
          key: >-
            bulkhead-${{ steps.tools.outputs.versions }}-${{ hashFiles('scripts/build-kernel', 'scripts/guest-kernel.config',
            'scripts/guest-kernel/**',
            'compat-tests/prepare', 'compat-tests/requirements.txt', 'compat-tests/harness/debian.py') }}

      - run: make test-kvm
