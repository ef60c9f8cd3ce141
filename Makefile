# Each target first installs the tools that it lacks: see scripts/setup.sh.
# The lab makes namespaces, so demo, bench, test, test-dist, lab-up and lab-down need root.

export PATH := $(CURDIR)/.tools/bin:$(PATH)
TARGET := $(or $(CARGO_TARGET_DIR),target)
LAB := $(TARGET)/debug/ulb-lab
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)

.PHONY: help demo test test-slow test-kernels test-arm64 fuzz build bench lint lab-up lab-down dist test-dist echo-image programs
.NOTPARALLEL:

help: ## List the targets
	@awk -F ':.*## ' 'NF == 2 {printf "  make %-12s %s\n", $$1, $$2}' Makefile

demo: programs ## Balance some clients on a cluster in namespaces, and remove it
	@scripts/setup.sh cluster
	@$(LAB) demo

test: programs ## Run the tests, or with ONLY=text those with that in their name
	@scripts/setup.sh test
	python3 scripts/test.py $(ONLY)

test-slow: programs ## Run the cluster tests that `make test` skips: upgrades, long outages, a soak, leaks, other pod networks, Helm 3 and Argo CD
	@scripts/setup.sh test oldest delivery
	@scripts/build-releases.sh
	python3 scripts/test.py --slow $(ONLY)

test-kernels: programs ## Run the packet and standalone tests on Debian's kernels; KERNELS=6.1 and ONLY=text pick
	@scripts/setup.sh kernels
	scripts/test-kernels.sh $(ONLY)

test-arm64: ## Run the packet tests on Debian's arm64 kernels, under QEMU; KERNELS=6.1 and ONLY=text pick
	@scripts/setup.sh arm64
	MACHINE=aarch64 scripts/test-kernels.sh $(ONLY)

fuzz: ## Fuzz each parser, or with ONLY=ini that one, for FUZZ_SECONDS=60
	@scripts/setup.sh fuzz
	scripts/fuzz.sh $(ONLY)

build: ## Build the programs into target/release
	@scripts/setup.sh build
	cargo build --release --locked --workspace --exclude ulb-testbed

bench: build programs ## Measure ulb beside its peers; BENCH_OPTIONS=--help lists the options
	@scripts/setup.sh bench
	@$(TARGET)/debug/ulb-bench --programs $(TARGET)/release --output $(TARGET)/bench $(BENCH_OPTIONS)

lint: ## Check format, lints and generated files
	@scripts/setup.sh build lint
	scripts/lint.sh

lab-up: programs ## Leave a cluster running; LAB_OPTIONS='--nodes 3' changes it
	@scripts/setup.sh cluster $(if $(findstring --router,$(LAB_OPTIONS)),routers)
	@$(LAB) up $(LAB_OPTIONS)

lab-down: ## Remove that cluster
	@if [ -x $(LAB) ]; then $(LAB) down; else echo 'No lab is up.'; fi

dist: ## Make the release's binaries and images for amd64 and arm64, and its chart, in dist/
	@scripts/setup.sh musl helm
	scripts/dist.sh

test-dist: dist programs ## Run the demo on dist/, and on what `cargo install` makes of a clone
	@scripts/setup.sh cluster images
	scripts/test-dist.sh $(LAB)

echo-image: programs ## Pack the examples' backend into target/ulb-echo.tar
	deploy/image.sh localhost/ulb-echo:$(VERSION) $(TARGET)/ulb-echo.tar $(TARGET)/debug/ulb-echo

# With the tests' features, so that the demo, the lab and the tests share one build of the dependencies.
programs:
	@scripts/setup.sh build
	cargo build --workspace --locked --bins --examples
