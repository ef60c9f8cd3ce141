//! The planner, over simulated maps: these objects in, these map entries out.

#![forbid(unsafe_code)]

mod agent;
mod maps;
mod scene;

mod entries;
mod incremental;
mod portless;
mod properties;
mod refusals;
mod take_over;
