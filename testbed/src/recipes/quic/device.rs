//! A `quinn` client that keeps its connection open between questions.

use std::net::SocketAddr;

use anyhow::Result;
use tokio::runtime::{Builder, Runtime};

use super::Transfer;
use crate::recipes::learned::Talk;
use crate::{Answer, Host};

pub struct Device {
    transfer: Transfer,
    runtime: Runtime,
}

impl Device {
    pub fn connect(host: &Host, server: SocketAddr) -> Result<Self> {
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let mut transfer = runtime.block_on(Transfer::open(host, server.ip(), server))?;
        // quinn changes its id once, when the server's first packets offer more. Later questions have the lasting id.
        runtime.block_on(transfer.exchange())?;
        Ok(Self { transfer, runtime })
    }
}

impl Talk for Device {
    fn ask(&mut self) -> Result<Answer> {
        self.runtime.block_on(self.transfer.exchange())
    }
}
