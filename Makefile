# docs/internals/development.md describes the targets. Each one works alone on a fresh machine, so it names all that it needs.

# Goes to `bulkhead up` for run, to scripts/test-install for test-install, and to pytest for soak and the other test-*.
# For bench it is the number of rounds, and for fuzz the number of seconds.
ARGS =
# Cargo features for the binary. There is one: containerd.
FEATURES =

venv := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/bulkhead/venv
on_kvm := scripts/kvm-rig --unless-hardware
as_root := $(shell [ "$$(id -u)" = 0 ] || echo sudo --preserve-env=HOME,XDG_CACHE_HOME)
on_qemu := compat-tests/run --engine qemu
# Runs two commands at once, waits for both, and fails if either does.
beside = $(1) & $(2); status=$$?; wait $$! && exit $$status

packages := $(addprefix packages-,build run test cluster runtimes tools fuzz)

# Steps run one at a time, because they share apt's lock and each uses every core.
.NOTPARALLEL:
.PHONY: build run package lint test test-slow test-kvm test-mounts test-runtimes test-tools test-cluster test-upgrade test-install
.PHONY: soak fuzz bench prepare $(packages)

# The scripts look for the binary in target/, whatever CARGO_TARGET_DIR says. The kernel's build and cargo's each have
# long stretches on one core, so they run side by side.
build: packages-build
	$(call beside,scripts/build-kernel >/dev/null,cargo build --release --locked -p bulkhead --features "$(FEATURES)" --target-dir target)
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
test test-slow test-kvm test-mounts test-runtimes test-tools test-cluster test-upgrade: FEATURES = containerd

# compat-tests/prepare mostly waits for downloads and the disk, so it runs beside the build.
test: packages-test
	+$(call beside,compat-tests/prepare,$(MAKE) build FEATURES=$(FEATURES))
	$(MAKE) lint
	cargo test --locked --workspace
ifeq ($(shell id -u),0)
	$(on_qemu) --unprivileged -n 2 -m 'not slow'
	$(on_qemu) -n 2 -m smoke
else
	$(on_qemu) -n 2 -m 'not slow'
endif
	$(on_kvm) compat-tests/run --engine kvm -m smoke

test-slow: prepare build
	$(on_qemu) --unprivileged -n 2 -m slow $(ARGS)

test-kvm: prepare build
	$(on_kvm) compat-tests/run --engine kvm $(ARGS)

test-mounts: prepare build
	compat-tests/prepare --mounts
	$(on_qemu) --unprivileged -m mounts $(ARGS)

test-runtimes: packages-runtimes prepare build
	compat-tests/prepare --runtimes
	$(on_qemu) --unprivileged -m runtimes $(ARGS)

test-tools: packages-tools prepare build
	compat-tests/prepare --tools
	$(on_qemu) --unprivileged -m tools $(ARGS)

# Root makes the nodes' network namespaces and the tenants' processes. No daemon or agent runs as root.
test-cluster: packages-cluster prepare build
	compat-tests/prepare --cluster
	release=$$(scripts/build-release "$$(grep -oE '^[0-9a-f]{40}' compat-tests/released/releases | tail -n 1)") && \
		$(as_root) $(on_qemu) --unprivileged --released "$$release" -m cluster $(ARGS)

test-upgrade: prepare build
	scripts/test-upgrade $(ARGS)

test-install: packages-test
	scripts/test-install $(ARGS)

soak: prepare build
	compat-tests/run --unprivileged -m soak -s $(ARGS)

fuzz: packages-fuzz
	scripts/fuzz/run $(ARGS)

bench: prepare build
	scripts/bench-start $(ARGS)
	scripts/bench-kvm $(ARGS)
	scripts/bench-suspension
	scripts/bench-suspension kvm 1 0
	scripts/bench-disk $(ARGS)
	scripts/bench-network $(ARGS)
	scripts/bench-network 3 32 kvm
	scripts/bench-layers
	scripts/bench-builds
	compat-tests/prepare --cluster
	scripts/bench-cluster
	compat-tests/prepare --bench
	scripts/bench-files $(ARGS:%=--rounds %)
	scripts/bench-files --scale
	scripts/bench-files --engine kvm --rounds 1 --large 128

prepare: packages-test
	compat-tests/prepare

$(packages): packages-%:
	scripts/install-packages $* $(FEATURES)
