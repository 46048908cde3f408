// What a box amounts to once its decision is taken into account, in numbers and in words.

export const isGiven = (box) => box.box !== null;
export const isRemoved = (box) => box.decision?.decision === "remove";
export const cornersOf = (box) => box.decision?.corners ?? box.corners;
export const labelOf = (box) => box.decision?.label ?? (isGiven(box) ? box.label : box.suggested_label);
export const clipped = (corners) => corners.map((share) => Math.min(Math.max(share, 0), 1));
export const hasArea = (corners) => Boolean(corners) && corners[0] < corners[2] && corners[1] < corners[3];

export function outcomeOf(box) {
  const { decision, label, corners } = box.decision ?? {};
  if (decision === "change") return [corners && "Moved", label && `Now ${label}`].filter(Boolean).join(". ");
  return { keep: "Kept as it is", remove: isGiven(box) ? "Removed" : "Dismissed", add: `Added as ${label}` }[decision] ?? "";
}

// Says what accepting the audit's suggestion would do, or returns nothing if there is none.
export function suggestionOf(box) {
  if (box.suggested_action === "add") return `Add it as ${box.suggested_label}`;
  if (box.suggested_action === "remove") return "Remove the box";
  if (box.suggested_action !== "change") return undefined;
  const relabel = box.faults.includes("wrong_label") && `relabel it as ${box.suggested_label}`;
  const steps = [box.suggested_corners && "move it to the green box", relabel].filter(Boolean).join(", and ");
  return steps[0].toUpperCase() + steps.slice(1);
}

// The decision that gives a box a new `label` or new `corners`, and keeps what was already changed.
export function changed(box, change) {
  if (!isGiven(box)) return { decision: "add", label: labelOf(box), corners: cornersOf(box), ...change };
  const earlier = box.decision?.decision === "change" ? box.decision : {};
  return { decision: "change", label: earlier.label, corners: earlier.corners, ...change };
}
