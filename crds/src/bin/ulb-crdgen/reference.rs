//! The manual's reference page, from the resources' schemas.

use serde_json::Value;

/// Takes the three resources' definitions.
pub fn page(balancer: &Value, pool: &Value, peer: &Value) -> String {
    let part = |crd: &Value, name| {
        table(&crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"][name])
    };
    include_str!("reference.md")
        .replace("{spec}\n", &part(balancer, "spec"))
        .replace("{status}\n", &part(balancer, "status"))
        .replace("{pool spec}\n", &part(pool, "spec"))
        .replace("{pool status}\n", &part(pool, "status"))
        .replace("{peer spec}\n", &part(peer, "spec"))
        .replace("{peer status}\n", &part(peer, "status"))
}

fn table(object: &Value) -> String {
    format!("| field | type | meaning |\n| --- | --- | --- |\n{}", rows("", object))
}

fn rows(prefix: &str, object: &Value) -> String {
    let mut text = String::new();
    for (name, field) in object["properties"].as_object().into_iter().flatten() {
        let required = object["required"].as_array().is_some_and(|names| names.iter().any(|n| n == name));
        let path = format!("{prefix}{name}");
        let traits: Vec<_> = [Some(kind(field)), required.then(|| "required".into()), default(field)]
            .into_iter()
            .flatten()
            .collect();
        let meaning = field["description"].as_str().unwrap_or_default().replace('\n', " ");
        text += &format!("| `{path}` | {} | {meaning} |\n", traits.join("; "));
        text += &rows(&format!("{path}."), field);
        // Conditions have Kubernetes's usual fields, and a section of their own.
        if name != "conditions" {
            text += &rows(&format!("{path}[]."), &field["items"]);
        }
    }
    text
}

fn kind(field: &Value) -> String {
    if let Some(choices) = field["enum"].as_array() {
        let choices: Vec<_> =
            choices.iter().filter_map(Value::as_str).map(|name| format!("`{name}`")).collect();
        return choices.join(", ");
    }
    match (field["type"].as_str(), field["maxItems"].as_u64(), field["maximum"].as_f64()) {
        (Some("array"), Some(most), _) => format!("list of up to {most} {}s", kind(&field["items"])),
        (Some("array"), None, _) => format!("list of {}s", kind(&field["items"])),
        (Some("object"), ..) if field["additionalProperties"].is_object() => "map of strings".into(),
        (Some("integer"), _, Some(most)) => format!("{} to {most}", field["minimum"].as_f64().unwrap_or(0.0)),
        (Some(name), ..) => name.into(),
        (None, ..) => "number or name".into(),
    }
}

fn default(field: &Value) -> Option<String> {
    match &field["default"] {
        Value::String(text) => Some(format!("default `{text}`")),
        value @ (Value::Number(_) | Value::Bool(_)) => Some(format!("default `{value}`")),
        _ => None,
    }
}
