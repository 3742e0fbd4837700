# ARGS goes to `bulkhead up` for run, to pytest for test-kvm, test-upgrade and soak, and is the rounds of bench or the seconds of fuzz.
ARGS =
# Cargo features for the binary: containerd.
FEATURES =

venv := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/bulkhead/venv
on_kvm := scripts/kvm-rig --unless-hardware
on_qemu := compat-tests/run --engine qemu

# The steps share apt's lock and every core.
.NOTPARALLEL:
.PHONY: build run package lint test test-kvm test-upgrade soak fuzz bench prepare packages-build packages-run packages-test

build: packages-build
	cargo build --release --locked -p bulkhead --features "$(FEATURES)"
	kernel=$$(scripts/build-kernel) && install -C -m 644 "$$kernel" target/release/bulkhead-vmlinux

run: packages-run build
	scripts/demo $(ARGS)

package: build
	scripts/package

lint: prepare
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets --all-features -- -D warnings
	scripts/lint-shell
	cd compat-tests && "$(venv)/bin/ruff" check && "$(venv)/bin/ruff" format --check && "$(venv)/bin/mypy"

# One build serves every test, so it has every feature.
test test-kvm: FEATURES = containerd

# Preparing mostly waits for downloads and the disk, so it goes on beside the build.
test: packages-test
	compat-tests/prepare & $(MAKE) build FEATURES=$(FEATURES); built=$$?; wait $$! && exit $$built
	$(MAKE) lint
	cargo test --locked --workspace
ifeq ($(shell id -u),0)
	$(on_qemu) --unprivileged -n 2
	$(on_qemu) -n 2 -m smoke
else
	$(on_qemu) -n 2
endif
	$(on_kvm) compat-tests/run --engine kvm -m smoke

test-kvm: prepare build
	$(on_kvm) compat-tests/run --engine kvm $(ARGS)

test-upgrade: prepare build
	scripts/test-upgrade $(ARGS)

soak: prepare build
	compat-tests/run --unprivileged -m soak -s $(ARGS)

fuzz:
	scripts/fuzz/run $(ARGS)

bench: prepare build
	scripts/bench-start $(ARGS)
	scripts/bench-kvm $(ARGS)
	scripts/bench-network $(ARGS)
	scripts/bench-layers
	scripts/bench-files $(ARGS)

prepare: packages-test
	compat-tests/prepare

packages-build packages-run packages-test: packages-%:
	scripts/install-packages $*
