//! The exchange with an agent: one line of JSON to it, and a line for each record back. An import's
//! file follows its request.

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::Verb;
use crate::answers::{
    Association, Event, Explanation, Finding, Forgotten, Imported, NodeRoutes, NodeStatus, Rebalanced,
};
use crate::archive::Entry;

/// An agent answers in the version that it is asked in, or refuses.
pub const VERSION: u32 = 1;
const SKEW: &str = "use the client of the agent's release";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Request {
    version: u32,
    /// Without a namespace, the balancer's name must be unique.
    pub namespace: Option<String>,
    pub verb: Verb,
}

impl Request {
    pub fn new(namespace: Option<String>, verb: Verb) -> Self {
        Self { version: VERSION, namespace, verb }
    }

    pub fn encode(&self) -> String {
        serde_json::to_string(self).expect("a request has no map")
    }

    pub fn decode(line: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Header {
            version: u32,
        }
        let release = env!("CARGO_PKG_VERSION");
        let Header { version } = serde_json::from_str(line).context("the request is not readable")?;
        ensure!(version == VERSION, "the agent, {release}, speaks version {VERSION}, not {version}: {SKEW}");
        serde_json::from_str(line)
            .with_context(|| format!("the agent, {release}, does not know this request: {SKEW}"))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub enum Record {
    #[serde(rename = "status")]
    Status(Box<NodeStatus>),
    #[serde(rename = "association")]
    Association(Association),
    #[serde(rename = "explanation")]
    Explanation(Explanation),
    /// From here on, packets are traced.
    #[serde(rename = "tracing")]
    Tracing,
    #[serde(rename = "event")]
    Event(Event),
    #[serde(rename = "forgotten")]
    Forgotten(Forgotten),
    /// From here on, clients are moved by this plan.
    #[serde(rename = "rebalancing")]
    Rebalancing(Rebalanced),
    #[serde(rename = "rebalanced")]
    Rebalanced(Rebalanced),
    /// This node has every association, and so takes part in an export or an import.
    #[serde(rename = "hasAll")]
    HasAll,
    #[serde(rename = "entry")]
    Entry(Entry),
    #[serde(rename = "imported")]
    Imported(Imported),
    #[serde(rename = "finding")]
    Finding(Finding),
    #[serde(rename = "routes")]
    Routes(NodeRoutes),
    /// Ends an answer that failed.
    #[serde(rename = "error")]
    Error(String),
    /// Ends a whole answer. An answer that lacks it was cut short.
    #[serde(rename = "end")]
    End,
}

impl Record {
    /// `line` is empty at the end of the stream. Returns `None` at the end of a whole answer.
    pub fn decode(line: &str) -> Result<Option<Self>> {
        ensure!(line.ends_with('\n'), "the answer was cut short: the agent may have stopped");
        match serde_json::from_str(line).with_context(|| format!("the answer is not readable: {SKEW}"))? {
            Self::End => Ok(None),
            Self::Error(message) => bail!(message),
            record => Ok(Some(record)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FORGET: &str = r#"{"version":1,"namespace":"iot","verb":{"forget":{"name":"coap","filter":{"client":{"range":"10.0.0.1/32","port":53},"backend":null}}}}"#;

    #[test]
    fn a_request_of_version_1_stays_readable() {
        assert_eq!(Request::decode(FORGET).unwrap().encode(), FORGET);
    }

    #[test]
    fn a_later_version_or_an_unknown_filter_is_refused() {
        for later in [FORGET.replace(":1,", ":2,"), FORGET.replace("backend", "olderThan")] {
            assert!(Request::decode(&later).unwrap_err().to_string().contains(SKEW), "{later}");
        }
    }

    #[test]
    fn only_an_end_record_ends_an_answer_well() {
        assert_eq!(Record::decode("\"end\"\n").unwrap(), None);
        assert_eq!(Record::decode("{\"error\":\"no\"}\n").unwrap_err().to_string(), "no");
        for cut in ["", "{\"association\":{\"cli"] {
            assert!(Record::decode(cut).unwrap_err().to_string().contains("cut short"));
        }
    }
}
