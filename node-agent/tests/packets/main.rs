//! The real kernel programs, run on described packets by `BPF_PROG_TEST_RUN`. Needs root.

mod rig;

mod associations;
mod client_rate;
mod connection_ids;
mod drops;
mod fragments;
mod hand_off;
mod headers;
mod homes;
mod learned_ids;
mod limits;
mod loads;
mod model;
mod own_ports;
mod paths;
mod proxy_protocol;
mod redirect;
mod reply_sources;
mod snat;
mod sweeps;
mod table;
mod untranslated;
