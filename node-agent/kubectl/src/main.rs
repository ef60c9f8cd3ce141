//! `kubectl ulb`: asks every agent through the API server, and merges the answers.

#![forbid(unsafe_code)]

mod absent;
mod agents;
mod balancers;
mod check;
mod cli;
mod cluster;
mod complete;
mod oidc;
mod silence;

use std::collections::BTreeMap;
use std::io::{Write, stdout};
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use clap::{CommandFactory, Parser};
use ulb_crds::condition::ACCEPTED;
use ulb_verbs::answers::Check;
use ulb_verbs::wire::{Record, Request};
use ulb_verbs::{BalancerName, Format, Kind, Printer, Status, Verb};

use crate::agents::Found;
use crate::cli::{Cli, Command, Options};

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    match ulb_verbs::ignoring_closed_output(run().await) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

async fn run() -> Result<()> {
    if complete::is_asked_for() {
        return complete::print_candidates().await;
    }
    let Cli { options, command } = Cli::parse();
    match command {
        Command::Verb(Verb::Status(Status { name: None })) => list(&options).await,
        _ if options.all_namespaces => {
            bail!("-A is only for `status` without a name: give the namespace with -n")
        }
        Command::Verb(verb) => ask(&options, verb).await,
        Command::Check(flags) => check::run(options, &flags).await,
        Command::Completion { shell } => {
            use clap_complete::Generator;
            let mut command = Cli::command().bin_name("kubectl-ulb");
            command.build();
            Ok(shell.try_generate(&command, &mut stdout())?)
        }
    }
}

async fn list(options: &Options) -> Result<()> {
    let client = cluster::connect(options).await?;
    let namespace = (!options.all_namespaces).then(|| client.default_namespace());
    let (list, mut errors) = balancers::list(&client, namespace).await;
    if errors.len() == Kind::ALL.len() {
        return Err(errors.swap_remove(0));
    }
    write!(stdout(), "{}", list.render(options.output)?)?;
    errors.iter().for_each(|error| eprintln!("error: {error:#}"));
    ensure!(errors.is_empty(), "the list is not whole");
    if list.balancers.is_empty() && options.output == Format::Text {
        let place = namespace.map(|it| format!(" in the namespace {it:?}: -A lists those of all"));
        eprintln!("No balancers found{}.", place.unwrap_or_default());
    }
    Ok(())
}

/// Returns the verb's balancer, if it takes one, and spells it in the verb as the agents do.
fn name_in(verb: &mut Verb) -> Result<Option<BalancerName>> {
    if !verb.is_about_a_balancer() {
        return Ok(None);
    }
    let typed = verb.balancer_mut().context("name a balancer: `kubectl ulb status` lists them")?;
    let name: BalancerName = typed.parse()?;
    *typed = name.to_string();
    Ok(Some(name))
}

async fn ask(options: &Options, mut verb: Verb) -> Result<()> {
    let name = name_in(&mut verb)?;
    let client = cluster::connect(options).await?;
    let upload = verb.upload(Some(client.default_namespace()))?;
    let conditions = match &name {
        Some(name) => balancers::conditions(&client, name).await?,
        None => Vec::new(),
    };
    let refusal = (conditions.iter().find(|it| it.kind == ACCEPTED && it.status == "False")).map(|it| {
        format!(
            "\nthe balancer is not accepted ({}): {}",
            it.reason,
            it.message.replace(char::is_control, " ")
        )
    });
    let found = agents::find(&client, options).await;
    let nodes = found.iter().flat_map(|found| &found.agents).map(|agent| agent.node.as_str());
    let mut printer = Printer::new(verb.clone(), options.output, nodes, stdout().lock());
    printer.set_conditions(conditions);
    let found = found.and_then(|found| match found.missing {
        Some(why) if found.agents.is_empty() && verb != Verb::Doctor => bail!(why),
        _ => Ok(found),
    });
    let Found { agents, missing } = match found {
        Ok(found) => found,
        // The conditions may say why there is no agent, and take fewer rights to read.
        Err(error) if matches!(verb, Verb::Status(_)) => return printer.finish().and(Err(error)),
        Err(error) => return Err(error),
    };
    match missing {
        Some(why) if verb == Verb::Doctor => {
            let remedy = "see \"If agents don't start\" in the manual's page on installing";
            printer.add("-", Record::Finding(Check::Agent.fault(why, remedy)))?;
        }
        Some(why) => eprintln!("warning: {why}"),
        None => {}
    }

    let request = Request::new(Some(client.default_namespace().to_owned()), verb.clone());
    let mut answers = agents::ask(&agents, &request, upload);
    let mut failures = BTreeMap::<String, Vec<&str>>::new();
    while let Some((index, answer)) = answers.recv().await {
        let node = &agents[index].node;
        match answer {
            Ok(record) => printer.add(node, record)?,
            Err(error) if verb == Verb::Doctor => printer.add(node, unanswered(&error))?,
            Err(error) => {
                if matches!(verb, Verb::Trace(_)) {
                    eprintln!("not tracing on {node}: {error:#}");
                }
                failures.entry(format!("{error:#}")).or_default().push(node);
            }
        }
        if printer.has_enough() {
            break;
        }
        if answers.is_empty() {
            printer.flush()?;
        }
    }
    let failed: usize = failures.values().map(Vec::len).sum();
    // A file's last line says that it is whole, which only a whole answer from every node shows.
    let has_something = if matches!(verb, Verb::Export(_)) { failed == 0 } else { failed < agents.len() };
    let finished = if has_something || matches!(verb, Verb::Status(_) | Verb::Doctor) {
        printer.finish()
    } else {
        Ok(())
    };
    if failed > 0 {
        let lines: String =
            failures.iter().map(|(why, nodes)| format!("\n  {}: {why}", nodes.join(", "))).collect();
        bail!(
            "{failed} of {} nodes gave no whole answer:{lines}{}",
            agents.len(),
            refusal.unwrap_or_default()
        );
    }
    finished
}

fn unanswered(error: &anyhow::Error) -> Record {
    let remedy = "see `kubectl describe` and `kubectl logs` of its pod, or run `ulb-agent doctor` there";
    Record::Finding(Check::Agent.fault(format!("{error:#}"), remedy))
}
