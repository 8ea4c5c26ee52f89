// Draws each section, and collects what its SVG buttons would save.

const pictures = [];
saveButton = (extension, _, file) => (extension === "svg" && pictures.push(file), []);

// There is no canvas to encode an image, so the pixels of each colour are one path.
bitmap = (rows, columns, pixel, { x = 0, y = 0, width, height }) => {
  const paths = {};
  for (const row of range(rows)) {
    for (const column of range(columns)) {
      const value = pixel(row, column);
      if (value) (paths[value] ??= []).push(`M${column} ${row}h1v1h-1z`);
    }
  }
  const transform = `translate(${x} ${y}) scale(${width / columns} ${height / rows})`;
  return svg("g", { transform, "shape-rendering": "crispEdges" },
    Object.entries(paths).map(([value, squares]) => svg("path", { d: squares.join(""), fill: `rgb(${value})` })));
};

for (const section of page.sections ?? []) ({ heat, contexts, chart, graph, attention })[section.kind]?.(section);

const whole = { width: 0, height: 0 };
const stacked = pictures.map((picture) => {
  const file = picture();
  const [, width, height] = file.match(/width="(\d+)" height="(\d+)"/).map(Number);
  const placed = `<g transform="translate(0 ${whole.height})">${file}</g>`;
  Object.assign(whole, { width: Math.max(whole.width, width), height: whole.height + height });
  return placed;
});
const frame = `xmlns="${SVG}" width="${whole.width}" height="${whole.height}" viewBox="0 0 ${whole.width} ${whole.height}"`;
stacked.length ? `<svg ${frame}><rect width="100%" height="100%" fill="#fff"/>${stacked.join("")}</svg>\n` : "";
