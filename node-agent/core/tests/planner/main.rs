//! The planner, over simulated maps: these objects in, these map entries out.

mod agent;
mod maps;
mod scene;

mod entries;
mod properties;
mod refusals;
