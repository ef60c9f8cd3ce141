//! The lines of a stream. Columns have fixed widths, since later rows are not known yet.

use std::fmt::Display;

use crate::answers::{Association, Event};
use crate::{HeldId, text};

pub trait Row {
    fn heading() -> String;
    fn line(&self) -> String;
}

impl Row for Association {
    fn heading() -> String {
        association_line([&"CLIENT", &"VIP", &"IDLE", &"ESTABLISHED", &"BACKEND"])
    }

    fn line(&self) -> String {
        let vip = self.vip.as_ref().map_or(&"-" as &dyn Display, |vip| vip);
        let (idle, established) = (text::age(self.idle_seconds), text::yes_or_no(self.established));
        let seen_as = self.snat.map(|mapped| format!(", which sees {mapped}")).unwrap_or_default();
        let id = |held: &HeldId| held.id.clone() + if held.contested { " (contested)" } else { "" };
        let ids = Vec::from_iter(self.learned_ids.iter().map(id)).join(", ");
        let ids = if ids.is_empty() { ids } else { format!(", with the ids {ids}") };
        association_line([&self.client, vip, &idle, &established, &self.backend]) + &seen_as + &ids
    }
}

fn association_line([client, vip, idle, established, backend]: [&dyn Display; 5]) -> String {
    format!("{client:28}  {vip:22}  {idle:6}  {established:11}  {backend}")
}

impl Row for Event {
    fn heading() -> String {
        event_line([&"TIME (UTC)", &"SOURCE", &"DESTINATION", &"DECISION", &"BACKEND"])
    }

    fn line(&self) -> String {
        let (seconds, millis) = (self.unix_millis / 1000, self.unix_millis % 1000);
        let time =
            format!("{:02}:{:02}:{:02}.{millis:03}", seconds / 3600 % 24, seconds / 60 % 60, seconds % 60);
        let backend = self.outcome.backend.as_deref().unwrap_or("-");
        event_line([&time, &self.source, &self.destination, &text::decision(&self.outcome), &backend])
    }
}

fn event_line([time, source, destination, decision, backend]: [&dyn Display; 5]) -> String {
    format!("{time:12}  {source:28}  {destination:28}  {decision:22}  {backend}")
}
