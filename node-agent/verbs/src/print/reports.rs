//! The answers to `explain`, `forget` and `doctor`.

use serde::Serialize;

use super::{FromNode, text};
use crate::answers::{Explanation, Finding, Forgotten, Level};

#[derive(Serialize)]
pub struct Explanations {
    pub nodes: Vec<FromNode<Explanation>>,
}

pub fn explanations(report: &Explanations) -> String {
    let paragraph = |FromNode { node, said }: &FromNode<Explanation>| {
        let mut lines = format!("{} -> {}, arriving on {node}: ", said.client, said.to);
        lines += &text::decision(&said.outcome);
        if let (Some(backend), Some(target)) = (&said.outcome.backend, said.target) {
            lines += &format!(" to {backend} at {target}");
        }
        said.why.iter().fold(lines + "\n", |lines, step| lines + "  " + &text::plain(step) + "\n")
    };
    report.nodes.iter().map(paragraph).collect::<Vec<_>>().join("\n")
}

#[derive(Serialize)]
pub struct Forgetting {
    pub forgotten: u64,
    pub nodes: Vec<FromNode<Forgotten>>,
}

pub fn forgetting(report: &Forgetting) -> String {
    let line = |FromNode { node, said }: &FromNode<Forgotten>| {
        format!("{node}: forgot {}\n", text::counted(said.forgotten, "association"))
    };
    report.nodes.iter().map(line).collect()
}

#[derive(Serialize)]
pub struct Findings {
    pub findings: Vec<FromNode<Finding>>,
}

pub fn findings(report: &Findings) -> String {
    let rows = report.findings.iter().flat_map(|FromNode { node, said }| {
        let level = match said.level {
            Level::Ok => "ok",
            Level::Warning => "WARNING",
            Level::Fault => "FAULT",
        };
        let remedy =
            said.remedy.iter().map(|remedy| ["", "", "", &format!("-> {remedy}")].map(str::to_owned));
        std::iter::once([node, &said.check, level, &said.message].map(str::to_owned)).chain(remedy)
    });
    text::table(["NODE", "CHECK", "RESULT", "DETAIL"], rows)
}
