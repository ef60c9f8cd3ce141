//! These objects in, that config and status out.

mod addresses;
mod backends;
mod cleanup;
mod conflicts;
mod guards;
mod health;
mod keys;
mod pods;
mod scene;
mod status;
mod writes;
